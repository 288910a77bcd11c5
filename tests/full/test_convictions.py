"""Requests that end a real engine, and faults that are no request's, with no flag for recovery."""

import pytest

from tests.support.calls import failure
from tests.support.faults import FaultyServer
from tests.support.models import guessable_llama
from tests.support.readers import Reader, stays_live_until_read
from tests.support.waiting import wait_until

TOKENS = 240
# Each with the place in its output of the token that ends the engine; None for its prompt.
CULPRITS = [
    (None, {}),
    (70, {"sampling": {"stream_interval": 100_000}}),
    (9, {"stream": False}),
    (5, {"sampling": {"n": 2}, "return_logprob": True}),
    (5, {"sampling": {"regex": "[a-z ]{900}"}}),
]


def serving(directory):
    return FaultyServer(directory, "--model-path", f"{guessable_llama()}/target")


def start_innocents(server, count=16):
    return [Reader(server.stream([200 + n, 7 + n], TOKENS, timeout=900)) for n in range(count)]


@pytest.mark.timeout(900)
def test_five_crashing_requests_one_after_another_among_16(tmp_path):
    with serving(tmp_path) as server:
        expected = [each.completes()[0].output_ids for each in start_innocents(server.wait_ready())]
        used, requests = {token for each in expected for token in each}, []
        prompts = iter(range(30_000, 31_000))
        for place, fields in CULPRITS:
            for prompt in prompts:
                made = list(server.generate([prompt], 80, **fields).output_ids)
                poison = prompt if place is None else made[place]
                if poison not in used | set(made[:place] if place else ()) | set(range(300)):
                    requests.append(([prompt], poison, fields))
                    break

        server.inject(step_time=0.1)
        innocents = start_innocents(server)
        wait_until(lambda: all(each.responses for each in innocents))
        for prompt, poison, fields in requests:
            server.inject(poison=poison, step_time=0.1)
            guilty = Reader(server.stream(prompt, 80, timeout=300, **fields))
            stays_live_until_read(server, [guilty], 300)
            assert guilty.status() == "INVALID_ARGUMENT", guilty.call.details()
            assert not any(each.done for each in innocents)
            server.wait_ready()
            assert failure(server.stream, prompt, 80, **fields)[0] == "INVALID_ARGUMENT"
        server.inject()
        assert [each.completes()[0].output_ids for each in innocents] == expected
        recovery = server.status().recovery
        assert (recovery.restarts, recovery.restarts_left) == (10, 3)
        assert server.metric("engine_restarts_given_back_total") == 10


@pytest.mark.parametrize("fault", [{"most_requests": 4}, {"raises": "broken"}], ids=str)
def test_a_fault_of_the_machine_convicts_nobody(tmp_path, fault):
    with serving(tmp_path) as server:
        server.wait_ready().inject(step_time=0.05)
        innocents = start_innocents(server, 8)
        wait_until(lambda: all(each.responses for each in innocents))
        server.inject(step_time=0.05, **fault)
        assert server.wait_exit(300) == 3
        assert {each.status() for each in innocents} == {"UNAVAILABLE"}
    assert "no request is to blame: check node" in server.log.splitlines()[-1]
    assert "ended the engine" not in server.log
