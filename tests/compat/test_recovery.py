"""One real engine with the overlap scheduler, ended in every way in the middle of its streams."""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import pytest
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.instance import temp_dir
from tests.support.calls import failure
from tests.support.fair_time import stretched
from tests.support.faults import FaultyServer, steps_of_trials
from tests.support.mixed import KINDS, LONG_STOP, TOKENS, seen
from tests.support.models import decode, distilgpt2, tiny_llama
from tests.support.readers import Reader, in_background, stays_live_until_read
from tests.support.router import Router
from tests.support.server import nothing_left_of
from tests.support.waiting import holds_until, wait_until

STALL, HANG = 3, 6
POISON = 4242


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    """A function that gives the shared server, and starts another only if a test has ended it."""
    with contextlib.ExitStack() as running:
        servers = []

        def running_server():
            if not servers or servers[-1].process.poll() is not None:
                servers.append(running.enter_context(started(tmp_path_factory.mktemp("recovery"))))
            return servers[-1]

        yield running_server


@pytest.fixture
def server(running_server):
    """Ready, idle and without a fault. Its counters hold what earlier tests have done."""
    server = running_server()
    server.inject()
    wait_until(lambda: server.status().requests_in_flight == 0, 120)
    yield server.wait_ready(120)
    server.inject()


@contextlib.contextmanager
def started(directory):
    flags = (
        *("--model-path", tiny_llama(), "--served-model-name", "tiny", "--engine-restarts", 20),
        *("--open-admin", "on", "--standby", "on"),
        *("--stall-timeout", STALL, "--hang-timeout", HANG, "--reasoning-parser", "deepseek-r1"),
        *("--enable-lora", "--max-lora-rank", 8),
        *("--lora-target-modules", "o_proj", "--enable-return-hidden-states", "--enable-metrics"),
    )
    # For speed: the model's threads would spin while a standby imports on their cores.
    options = {"env": {"OMP_NUM_THREADS": "1"}}
    with FaultyServer(directory, *flags, **options) as server:
        adapter = pb.LoadLoRAAdapterRequest(
            lora_id="later", lora_name="later", lora_path=f"{tiny_llama()}/adapter"
        )
        assert server.wait_ready().stub.LoadLoRAAdapter(adapter).success
        yield server


def start_mixed(server):
    """32 greedy streams. No two prompts begin alike, so that none is counted as cached."""
    assert server.stub.FlushCache(common.FlushCacheRequest(timeout_s=10)).success
    return [
        Reader(server.stream([100 + number, 222, 3333, 44], TOKENS, timeout=300, **fields))
        for number, fields in enumerate(KINDS * 2)
    ]


@pytest.fixture(scope="module")
def undisturbed(running_server):
    results = list(map(seen, start_mixed(running_server().wait_ready(120))))
    completes = [exact[0][0] for exact, _ in results]
    assert (completes[8].completion_tokens, completes[9].matched_stop_str) == (71, LONG_STOP)
    assert completes[12].reasoning_tokens == TOKENS
    return results


def in_the_middle(server):
    """Past the 50 tokens at which a scheduler reports the requests that do not stream."""
    server.wait_ready(60).inject(step_time=0.04)
    readers = start_mixed(server)
    wait_until(lambda: len(readers[0].tokens()) > 54, 120)
    assert not any(reader.done for reader in readers)
    return readers


def assert_undisturbed(server, readers, undisturbed):
    stays_live_until_read(server, readers, 200)
    for kind, reader, (exact, numbers) in zip(KINDS * 2, readers, undisturbed, strict=True):
        assert seen(reader) == (exact, pytest.approx(numbers, abs=2e-3)), kind


def test_sigkill_and_a_second_one_during_the_restart(server, undisturbed):
    readers = in_the_middle(server.wait_standby())
    prefilled = server.metric("sglang:realtime_tokens_total")
    resumed = server.metric("requests_resumed_total")
    server.inject(blocks=True)
    # As a cleaner of old files would.
    shutil.rmtree(Path(temp_dir(), f"smg-servicer-{server.status().instance_id}"))
    server.kill()
    wait_until(lambda: server.status().warmup.workers[0].state == "running", 60)
    server.kill()
    server.inject()
    assert_undisturbed(server, readers, undisturbed)
    assert server.metric("sglang:realtime_tokens_total") > prefilled
    assert server.metric("requests_resumed_total") - resumed == 32


@pytest.mark.long
@pytest.mark.parametrize("fault", [{"raises": "broken"}, {"blocks": True}], ids=str)
def test_a_forward_that_fails(server, undisturbed, fault, tmp_path):
    quarantined = server.metric("requests_quarantined_total")
    readers, restarts = in_the_middle(server), server.status().recovery.restarts
    with server.fault(**fault):
        holds_until(
            lambda: server.check("liveness"), lambda: server.status().recovery.restarts > restarts
        )
    server.inject(lists_batches_in=str(tmp_path / "batches"))
    assert_undisturbed(server, readers, undisturbed)
    steps, suspects = steps_of_trials(tmp_path / "batches")
    assert (suspects >= 32, steps <= 4 * suspects) == (True, True), (steps, suspects)
    cause = "RuntimeError: broken" if "raises" in fault else "rank 0 is hung"
    assert cause in server.status().recovery.last_cause
    assert server.metric("requests_quarantined_total") == quarantined


def test_a_request_that_crashes_the_forward_is_found_among_16(server):
    def start_innocents():
        return [Reader(server.stream([200 + n, 7], 60, timeout=300)) for n in range(16)]

    expected = [reader.completes()[0].output_ids for reader in start_innocents()]
    restarts = server.status().recovery.restarts
    with server.fault(poison=POISON, step_time=0.02):
        innocents = start_innocents()
        wait_until(lambda: all(reader.responses for reader in innocents))
        guilty = Reader(server.stream([31_337, POISON], request_id="guilty", timeout=300))
        stays_live_until_read(server, [guilty, *innocents], 200)
        assert guilty.status() == "INVALID_ARGUMENT"
        assert [reader.completes()[0].output_ids for reader in innocents] == expected
        assert failure(server.stream, [31_337, POISON])[0] == "INVALID_ARGUMENT"
    assert server.status().recovery.restarts - restarts == 2
    assert 'request "guilty" ended the engine' in server.log
    assert "31337" not in server.log


@pytest.mark.long
def test_sigkill_behind_the_real_router(server, tmp_path):
    def ask(number):
        body = {"model": "tiny", "temperature": 0, "max_tokens": TOKENS, "ignore_eos": True}
        body |= {"messages": [{"role": "user", "content": decode([300 + number, 11])}]}
        body |= [{}, {"n": 2}, {"logprobs": True}, {"frequency_penalty": 1}][number % 4]
        if number % 8 < 4:
            reply = router.post("/v1/chat/completions", **body)
            return [reply], reply["usage"]["completion_tokens"]
        body["stream_options"] = {"include_usage": True}
        events = router.events("/v1/chat/completions", **body)
        return events, events[-1]["usage"]["completion_tokens"]

    def said(answer):
        events, count = answer.result(200)
        texts, logprobs = {}, []
        for choice in (choice for event in events for choice in event["choices"]):
            part = choice.get("message") or choice["delta"]
            text = (part.get("reasoning_content") or "") + (part.get("content") or "")
            texts[choice["index"]] = texts.get(choice["index"], "") + text
            logprobs += [
                each["logprob"] for each in (choice.get("logprobs") or {}).get("content", ())
            ]
        return texts, count, pytest.approx(logprobs, abs=2e-3)

    template = tmp_path / "chat.jinja"
    template.write_text("{{ messages[0].content }}")
    flags = ("--model-path", distilgpt2(), "--chat-template", template)
    with Router(tmp_path, f"grpc://{server.address}", *flags) as router:
        router.wait_ready()
        expected = [said(answer) for answer in [in_background(ask, n) for n in range(32)]]
        assert all(texts[0] for texts, _, _ in expected)
        assert expected[2][2].expected
        server.wait_standby().inject(step_time=0.04)
        wait_until(lambda: server.metric("requests_in_flight") == 0)
        made = server.metric("tokens_total", kind="generated")
        answers = [in_background(ask, number) for number in range(32)]
        wait_until(lambda: server.metric("requests_in_flight") == 40)
        wait_until(lambda: server.metric("tokens_total", kind="generated") > made + 400, 60)
        server.kill()
        server.inject()
        holds_until(lambda: server.check("liveness"), lambda: all(a.done() for a in answers), 120)
        for answer, wanted in zip(answers, expected, strict=True):
            texts, count, logprobs = said(answer)
            assert (texts, count, logprobs.expected) == wanted


def test_a_killed_manager_then_an_abort_a_deadline_and_sigterm(server, undisturbed):
    readers = in_the_middle(server)
    aborted = Reader(server.stream(tokens=900, request_id="mine"))
    expiring = Reader(server.stream(tokens=900, timeout=stretched(3)))
    wait_until(lambda: aborted.responses and expiring.responses)
    # The next engine's warm-up waits for this to end.
    server.inject(blocks=True)
    os.kill(server.pids("manager")[0], signal.SIGKILL)
    wait_until(lambda: server.metric("requests_held") >= 33)
    assert server.stub.Abort(pb.AbortRequest(request_id="mine")).success
    assert aborted.completes()[0].finish_reason == "abort"
    assert expiring.status() == "DEADLINE_EXCEEDED"
    with nothing_left_of(server):
        server.process.terminate()
        wait_until(lambda: server.status().phase == "draining")
        server.inject()
        for reader, (exact, numbers) in zip(readers, undisturbed, strict=True):
            assert seen(reader) == (exact, pytest.approx(numbers, abs=2e-3))
        assert server.wait_exit() == 0
