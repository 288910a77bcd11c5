"""A prefill server with two ranks and a decode server, over Mooncake's TCP transport."""

import contextlib
import urllib.request
from types import SimpleNamespace

import pytest

from smg_grpc_servicer.ipc import calls
from tests.support.calls import completes, failure
from tests.support.faults import FaultyServer
from tests.support.models import (
    decode,
    distilgpt2,
    encode,
    greedy_reference,
    reference_model,
    tiny_llama,
)
from tests.support.readers import Reader
from tests.support.router import Router
from tests.support.server import free_ports
from tests.support.waiting import POLL_OF_A_START, holds_for, wait_until

TEXT = "The capital of France is"
STALL = 3


def expected():
    return greedy_reference(reference_model(tiny_llama()), encode(TEXT), 4)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("pair"), free_ports(1)

    def start(mode, *flags):
        flags += ("--model-path", tiny_llama(), "--served-model-name", "tiny")
        flags += ("--disaggregation-mode", mode, "--disaggregation-bootstrap-port", port)
        flags += ("--disaggregation-transfer-backend", "mooncake_tcp", "--stall-timeout", STALL)
        flags += ("--warmup-features", "on", "--engine-restarts", 1, "--standby", "off")
        return FaultyServer(directory, *flags, env={"SGLANG_HOST_IP": "127.0.0.1"})

    with (
        start("prefill", "--dp-size", 2) as prefill,
        # The default backup pins its memory with CUDA.
        start("decode", "--disaggregation-decode-retraction-backup", "none") as decoder,
    ):
        yield SimpleNamespace(prefill=prefill.wait_ready(), decode=decoder.wait_ready(), port=port)


def peer(pair, room):
    return {"bootstrap_host": "127.0.0.1", "bootstrap_port": pair.port, "bootstrap_room": room}


def test_both_warm_up_and_answer_probes(pair):
    for server in (pair.prefill, pair.decode):
        wait_until(lambda s=server: s.metric("health_signals_total", kind="request_backed") >= 2)
        assert failure(server.stream)[0] == "INVALID_ARGUMENT"
        warmup = server.status().warmup.workers[0]
        assert {"repetition penalty", "grammar"} <= set(warmup.steps_run)
        assert warmup.steps_skipped == []
    with urllib.request.urlopen(f"http://127.0.0.1:{pair.port}/health", timeout=5) as response:
        assert response.status == 200


def test_a_pair_prefills_the_prompt_of_several_samples_once(pair):
    request = {"sampling": {"n": 4}, "disaggregated_params": peer(pair, 77)}
    prompt = range(1000, 1200)
    decoding = pair.decode.stream(prompt, **request)
    prefilled = completes(pair.prefill.stream(prompt, **request))
    assert [each.cached_tokens for each in prefilled] == [0, 199, 199, 199]
    tokens = greedy_reference(reference_model(tiny_llama()), prompt, 4)
    assert [list(each.output_ids) for each in completes(decoding)] == [tokens] * 4


def test_a_decode_waits_for_a_prefill_that_is_pinned_against_its_room(pair):
    decoding = pair.decode.stream(encode(TEXT), disaggregated_params=peer(pair, 8))
    wait_until(lambda: pair.decode.states() == ["waiting_on_peer"])
    holds_for(lambda: pair.decode.check("readiness"), 2 * STALL + 1)
    pinned = {"disaggregated_params": peer(pair, 8), "data_parallel_rank": 1}
    assert pair.prefill.generate(encode(TEXT), **pinned).completion_tokens == 1
    assert list(completes(decoding)[0].output_ids) == expected()


def test_a_dp_aware_router_pins_ranks_and_draws_rooms_at_random(pair, tmp_path):
    flags = (
        *("--pd-disaggregation", "--prefill", f"grpc://{pair.prefill.address}", pair.port),
        *("--decode", f"grpc://{pair.decode.address}", "--dp-aware", "--policy", "round_robin"),
        *("--model-path", distilgpt2()),
    )
    body = {"model": "tiny", "prompt": TEXT, "max_tokens": 4, "temperature": 0}
    with Router(tmp_path, None, *flags) as router:
        wait_until(lambda: len(router.wait_ready().get("/workers")["workers"]) == 3)
        texts = [router.post("/v1/completions", **body)["choices"][0]["text"] for _ in range(12)]
    assert texts == [decode(expected())] * 12


@pytest.mark.parametrize("fault", ["blocks", "nan"])
def test_an_idle_decode_server_with_a_broken_forward_is_not_ready(pair, fault):
    with pair.decode.fault(**{fault: True}):
        wait_until(lambda: pair.decode.check("readiness") is False, 2 * STALL + 1)
    pair.decode.wait_ready(10)


def test_a_prefill_server_whose_numbers_are_not_finite_is_not_ready(pair):
    with pair.prefill.fault(nan=True):
        wait_until(lambda: "not finite" in pair.prefill.reason("readiness"), 2 * STALL + 1)
    pair.prefill.wait_ready(10)


def through_both(pair, room):
    decoding = pair.decode.stream(encode(TEXT), disaggregated_params=peer(pair, room), timeout=20)
    pair.prefill.generate(encode(TEXT), disaggregated_params=peer(pair, room), timeout=20)
    return list(completes(decoding)[0].output_ids)


def test_both_pause_and_take_an_update(pair):
    assert "decode server" in pair.decode.command_line("pause", "--mode", "retract").stderr
    for server in (pair.prefill, pair.decode):
        server.admin(calls.Pause("abort"))
        server.admin(calls.UpdateWeights(tiny_llama()))
    servers = (pair.prefill, pair.decode)
    wait_until(lambda: pair.prefill.states() + pair.decode.states() == ["paused"] * 3)
    holds_for(
        lambda: {state for each in servers for state in each.states()} == {"paused"}, STALL + 1
    )
    for server in servers:
        server.admin(calls.Continue())
    assert through_both(pair, 20) == expected()


@contextlib.contextmanager
def only_the_transfer_under_way_ends(pair, room):
    assert [through_both(pair, room + rank) for rank in (0, 1)] == [expected()] * 2
    fields = {"disaggregated_params": peer(pair, room + 2), "timeout": 300}
    waiting = Reader(pair.decode.stream(encode(TEXT), **fields))
    wait_until(lambda: pair.decode.states() == ["waiting_on_peer"])
    yield
    assert waiting.status() == "UNAVAILABLE"
    for server in (pair.prefill, pair.decode):
        server.wait_ready()
    assert [through_both(pair, room + 4 + rank) for rank in (0, 1)] == [expected()] * 2


def test_a_prefill_restart_that_no_heartbeat_has_missed(pair):
    def listens_again():
        return pair.prefill.log.count("INFO loading tiny") == 2

    # Frozen, the decode server finds the bootstrap port never closed, as after a quick restart.
    with only_the_transfer_under_way_ends(pair, 30), pair.decode.frozen("scheduler"):
        pair.prefill.kill()
        wait_until(listens_again, 150, slowest_poll=POLL_OF_A_START)


def test_a_decode_restart(pair):
    with only_the_transfer_under_way_ends(pair, 40):
        pair.decode.kill()
