"""Restarting the engine in place, with real processes and scripted schedulers."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.contract.conftest import HANG, NO_RESTARTS, OPEN_ADMIN, SHORT_TIMEOUTS, STALL
from tests.scripted.scheduler import expected_tokens
from tests.support.calls import failure, generate_request
from tests.support.fair_time import fair_time, stretched
from tests.support.readers import Reader, stays_live_until_read
from tests.support.server import files_of, is_running, nothing_left_of, run_cli
from tests.support.waiting import wait_until

SLOW = {"step_time": 0.01}
IMAGE = {
    "pixel_values": {"data": bytes(4096), "shape": [1024], "dtype": "float32"},
    "mm_placeholders": [{"offset": 0, "length": 1}],
}


def begun(server, prompt=(1,), tokens=60, **fields):
    """A stream that a scheduler has, and that has had a token if it streams."""
    seen = len(server.client_requests())
    reader = Reader(server.stream(prompt, tokens, **fields))
    wait_until(lambda: len(server.client_requests()) > seen)
    wait_until(lambda: reader.responses or fields.get("stream") is False)
    return reader


def is_whole(reader, prompt=(1,), tokens=60, samples=1):
    wanted = [expected_tokens(prompt, tokens, sample) for sample in range(samples)]
    streamed = [reader.completes() and reader.tokens(sample) for sample in range(samples)]
    is_streamed_right = streamed in (wanted, [[]] * samples)
    return is_streamed_right and [list(each.output_ids) for each in reader.completes()] == wanted


def hold_the_next_load(server):
    (server.model / "loading").touch()


@pytest.mark.parametrize("role", ["scheduler", "controller", "manager"])
def test_a_death_loses_no_request_and_leaves_nothing_of_the_old_engine(start, role):
    server = start(*SHORT_TIMEOUTS, "--vision", "--workers", 2, ranks=2, script=SLOW)
    wait_until(lambda: server.metric("health_signals_total", dp_rank=1) >= 2)
    old = [psutil.Process(pid) for pid in server.pids("scheduler") + server.pids("manager")]
    leftover = Path(f"/dev/shm/sglang_loads_{server.status().instance_id}_0.shm")
    leftover.touch()
    stubs = [type(server.stub)(server.connect()) for _ in range(6)]
    request = generate_request([1], 150, sampling={"n": 2}, return_logprob=True, mm_inputs=IMAGE)
    readers = [Reader(stub.Generate(request)) for stub in stubs]
    whole = begun(server, tokens=150, stream=False)
    wait_until(lambda: all(reader.responses for reader in readers))
    signals = server.metric("health_signals_total")
    server.kill(role)
    stays_live_until_read(server, [*readers, whole])
    assert is_whole(whole, tokens=150)
    for reader in readers:
        assert is_whole(reader, tokens=150, samples=2)
        logprobs = reader.completes()[1].output_logprobs.token_logprobs
        assert list(logprobs) == [-token for token in expected_tokens([1], 150, 1)]
    assert not any(map(is_running, old))
    assert not leftover.exists()
    assert not [path for path in files_of(server.status().instance_id) if "image" in path.name]
    assert server.metric("health_signals_total") >= signals
    assert server.metric("engine_restarts_total", cause="crash") == 1
    wait_until(lambda: server.metric("requests_resumed_total") == 7)
    assert server.metric("requests_quarantined_total") == 0
    assert "was killed by SIGKILL" in run_cli("status", server.health_address).stdout


def test_what_callers_get_while_the_engine_is_away(start):
    server = start("--workers", 2, script=SLOW)
    aborted, kept = begun(server, tokens=5000, request_id="mine"), begun(server, tokens=200)
    expiring = begun(server, tokens=5000, timeout=stretched(3))
    hold_the_next_load(server)
    server.kill()
    wait_until(lambda: server.metric("requests_held") == 3)
    assert [server.check(name) for name in ("readiness", "liveness", "startup", "")] == [
        *(False, True, True, True)
    ]
    code, details = failure(server.stream)
    assert (code, details[:35]) == ("UNAVAILABLE", "the engine is restarting: scheduler")
    assert not server.stub.HealthCheck(pb.HealthCheckRequest()).healthy
    assert type(server.stub)(server.connect()).Abort(pb.AbortRequest(request_id="mine")).success
    (complete,) = aborted.completes()
    assert (complete.finish_reason, list(complete.output_ids)) == ("abort", aborted.tokens())
    assert expiring.status() == "DEADLINE_EXCEEDED"
    with nothing_left_of(server):
        server.process.terminate()
        wait_until(lambda: server.status().phase == "draining")
        server.finish_loading()
        assert is_whole(kept, tokens=200)
        assert server.wait_exit() == 0
    assert len([each for each in server.client_requests() if each["made"]]) == 1


def test_a_second_death_during_the_restart_blames_nobody(start):
    server = start(script=SLOW)
    stream = begun(server)
    first = server.pids("scheduler")
    hold_the_next_load(server)
    server.kill()
    wait_until(lambda: server.pids("scheduler") not in ([], first))
    server.kill()
    server.finish_loading()
    assert is_whole(stream)


def test_a_hung_rank_is_replaced_before_liveness_fails(start):
    server = start(*SHORT_TIMEOUTS, script=SLOW)
    stream = begun(server)
    with server.frozen("scheduler"):
        stays_live_until_read(server, [stream])
    assert is_whole(stream)
    assert server.metric("engine_restarts_total", cause="hang") == 1
    assert "scheduler.py" in server.log.partition("stack of scheduler dp0")[2]


@pytest.mark.parametrize("fault", ["crashes_on", "hangs_on"])
def test_the_request_that_ends_the_engine_is_found(start, fault):
    timeouts = ("--stall-timeout", 0.5, "--hang-timeout", 1.5)
    server = start(*timeouts, "--workers", 2, script={"step_time": 0.005, fault: 777})
    stubs = [type(server.stub)(server.connect()) for _ in range(8)]
    innocent = [Reader(stub.Generate(generate_request([1], 200))) for stub in stubs]
    wait_until(lambda: all(reader.responses for reader in innocent))
    poison = {"prompt": [123, 634], "tokens": 40, "stream": False}
    guilty = Reader(server.stream(**poison, request_id="bad\nINFO forged"))
    stays_live_until_read(server, [guilty, *innocent])
    assert guilty.status() == "INVALID_ARGUMENT"
    assert all(is_whole(reader, tokens=200) for reader in innocent)
    for stub in stubs:
        retry = generate_request(**poison, request_id="another")
        assert failure(stub.Generate, retry)[0] == "INVALID_ARGUMENT"
    assert server.generate([123, 635], 4).completion_tokens == 4
    assert server.status().recovery.restarts == 2
    assert server.metric("requests_quarantined_total") == 1
    assert 'request "bad\\nINFO forged" ended the engine' in server.log
    assert "123, 634" not in server.log


def test_a_crash_that_no_request_caused_blames_nobody(start):
    server = start(script=SLOW)
    stream = begun(server, tokens=200)
    for restarts in (1, 2, 3):
        hold_the_next_load(server)
        server.script(exit_code=1, wait=False)
        server.wait_restarts(restarts)
        server.script(exit_code=None, wait=False)
        server.finish_loading()
        server.wait_ready(15)
    assert is_whole(stream, tokens=200)
    stream = begun(server)
    with nothing_left_of(server):
        os.kill(server.pids("scheduler")[0], signal.SIGKILL)
        assert stream.status() == "UNAVAILABLE"
        assert server.wait_exit() == 3
    assert "SIGKILL; the 3 --engine-restarts of an hour are used up" in server.log.splitlines()[-1]
    assert "ended the engine" not in server.log


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [
        ("unloadable", "the restart failed: the scripted model does not load"),
        ("loading", "the restart overran the --restart-timeout of 3 s"),
        ("warm-up", "the restart failed: warm-up failed: scripted failure"),
    ],
)
def test_a_restart_that_fails_exits_with_the_cause(start, obstacle, cause):
    bound = ("--restart-timeout", 3) if obstacle == "loading" else ()
    server = start(*bound, "--resume-timeout", 1, script=SLOW)
    stream = begun(server, tokens=5000)
    (server.model / obstacle).touch()
    server.script(fail_prefix="w")
    with nothing_left_of(server):
        os.kill(server.pids("scheduler")[0], signal.SIGKILL)
        assert stream.status() == "UNAVAILABLE"
        assert server.wait_exit() == 1
    assert cause in server.log.splitlines()[-1]
    assert obstacle != "loading" or "--resume-timeout of 1 s" in stream.call.details()


def test_adapters_come_back_and_kv_subscribers_start_again(start):
    server = start(*OPEN_ADMIN, script=SLOW | {"kv_batches": 2})
    for name in ("kept", "dropped"):
        adapter = pb.LoadLoRAAdapterRequest(lora_id=name, lora_name=name, lora_path="/a")
        assert server.stub.LoadLoRAAdapter(adapter).success
    assert server.stub.UnloadLoRAAdapter(pb.UnloadLoRAAdapterRequest(lora_name="dropped")).success
    events = server.stub.SubscribeKvEvents(common.SubscribeKvEventsRequest())
    cursor = next(events).sequence_number
    stream = begun(server, lora_id="kept")
    server.kill("manager")
    assert is_whole(stream)
    listed = server.stub.ListLoadedLoRAAdapters(pb.ListLoadedLoRAAdaptersRequest())
    assert [each.lora_id for each in listed.loaded_adapters] == ["kept"]
    assert failure(list, events)[0] == "UNAVAILABLE"
    again = common.SubscribeKvEventsRequest(start_sequence_number=cursor)
    assert failure(server.stub.SubscribeKvEvents, again)[0] == "OUT_OF_RANGE"


def test_what_cannot_be_continued_exactly_is_run_again_or_ends(start):
    server = start(script=SLOW)
    streamed = begun(server, tokens=150, return_hidden_states=True)
    unsent = begun(server, tokens=150, return_hidden_states=True, stream=False)
    wait_until(lambda: len(streamed.tokens()) > 70)
    server.kill()
    assert streamed.status() == "UNAVAILABLE"
    assert "hidden states" in streamed.call.details()
    assert is_whole(unsent, tokens=150)
    assert [each["made"] for each in server.client_requests()] == [0, 0, 0]

    stream = begun(server)
    (server.model / "model.safetensors").touch()
    server.kill()
    assert stream.status() == "UNAVAILABLE"
    assert stream.call.details() == "the engine restarted with other weights"


def test_a_standby_that_dies_is_replaced_and_harms_nobody(start):
    server = start().wait_standby()
    (first,) = server.pids("standby")
    os.kill(first, signal.SIGKILL)
    (second,) = wait_until(lambda: set(server.pids("standby")) - {first})
    assert server.wait_standby().status().recovery.restarts == 0
    server.kill()
    assert server.wait_ready(15).pids("manager") == [second]


def test_without_a_standby_a_restart_starts_cold(start):
    server = start("--standby", "off", script=SLOW)
    stream = begun(server)
    assert server.pids("standby") == []
    server.kill()
    assert is_whole(stream)


@pytest.mark.timed
def test_without_restarts_a_hung_server_lets_go_and_sigterm_does_not_wait(start):
    server = start(*NO_RESTARTS, *SHORT_TIMEOUTS, script=SLOW)
    streaming = begun(server, tokens=5000)
    with server.frozen("scheduler"), nothing_left_of(server):
        frozen_at, began, unsent = time.monotonic(), fair_time(), Reader(server.stream())
        assert (streaming.status(), unsent.status()) == ("UNAVAILABLE", "UNAVAILABLE")
        assert time.monotonic() - frozen_at > HANG - 0.5
        assert fair_time() - began < HANG + 1.5
        assert unsent.call.details().startswith("rank 0 is hung")
        server.process.terminate()
        assert server.wait_exit(2.5) == 0


@pytest.mark.parametrize("fault", ["frozen", "blocked"])
def test_a_stall_releases_what_has_sent_nothing_unless_it_may_be_the_cause(start, fault):
    server = start("--release-on-stall", "on", "--stall-timeout", STALL, script=SLOW)
    streaming, running = begun(server, tokens=100), begun(server, tokens=100, stream=False)
    wait_until(lambda: server.status().ranks[0].load.running_requests == 2)
    scheduler = psutil.Process(server.pids("scheduler")[0])
    scheduler.suspend() if fault == "frozen" else server.script(blocked=True)
    assert failure(server.stream, timeout=stretched(STALL + 2))[0] == "UNAVAILABLE"
    assert failure(server.stream, timeout=stretched(0.5))[1].startswith("rank 0 is stalled")
    scheduler.resume()
    server.script(blocked=False)
    assert is_whole(streaming, tokens=100)
    assert running.status() == ("UNAVAILABLE" if fault == "frozen" else "OK")


def test_a_follower_refuses_restarts(tmp_path):
    result = run_cli("serve", tmp_path, "--node-rank", 1, "--engine-restarts", 3)
    assert result.returncode == 1
    assert result.stderr.startswith("error: --engine-restarts needs a server on one node")


@pytest.mark.parametrize("flags", [("--engine-restarts", 0), ("--nnodes", 2)])
def test_restarts_are_off_when_told_so_and_on_several_nodes(start, flags):
    server = start(*flags)
    recovery = server.status().recovery
    assert (recovery.restarts_allowed, recovery.restarts_left, recovery.standby) == (0, 0, "none")
    os.kill(server.pids("scheduler")[0], signal.SIGKILL)
    assert server.wait_exit() == 1
