"""Cordon, pause, update and restart, with real processes and scripted schedulers."""

import os
import signal

import pytest
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc import calls
from tests.contract.conftest import HANG, SHORT_TIMEOUTS, STALL
from tests.contract.test_recovery import SLOW, begun, is_whole
from tests.scripted.scheduler import expected_tokens
from tests.support.calls import failure, generate_request
from tests.support.fair_time import stretched
from tests.support.readers import Reader, in_background
from tests.support.waiting import holds_for, wait_until


def refusal(server, operation):
    with pytest.raises(RequestError) as caught:
        server.admin(operation)
    return caught.value.code, caught.value.message


def shift_of(server, **fields):
    return server.generate([1], 1, **fields).output_ids[0] - expected_tokens([1], 1)[0]


def weight_version(server):
    return server.stub.GetModelInfo(pb.GetModelInfoRequest()).weight_version


def test_a_cordon_lets_streams_finish_and_can_wait_for_them(start):
    server = start("--drain-delay", 1, script=SLOW)
    stream = begun(server)
    server.script(blocked=True)
    assert server.command_line("cordon", "--reason", "bad [GPU]").stdout == "cordoned\n"
    assert [server.check(name) for name in ("readiness", "liveness", "")] == [False, True, True]
    assert server.stub.HealthCheck(pb.HealthCheckRequest()).message == "cordoned: bad [GPU]"
    code, message = refusal(server, calls.Cordon(wait=1))
    assert (code, "1 requests are in flight" in message) == ("DEADLINE_EXCEEDED", True)
    wait_until(
        lambda: failure(server.stream, timeout=0.3) == ("UNAVAILABLE", "cordoned: bad [GPU]")
    )
    assert server.metric("cordoned") == 1
    waiting = in_background(server.command_line, "cordon", "--wait", "30")
    server.script(blocked=False)
    assert waiting.result().stdout == "cordoned, and empty\n"
    assert is_whole(stream)
    assert server.command_line("uncordon").returncode == 0
    assert server.wait_ready(1).generate().completion_tokens == 4
    server.admin(calls.Cordon())
    assert server.generate().completion_tokens == 4


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_pause_is_live_without_probes_and_a_freeze_in_it_is_seen(start, mode):
    server = start(*SHORT_TIMEOUTS, "--max-paused-requests", 2, ranks=2, script=SLOW)
    stream = begun(server)
    server.admin(calls.Pause(mode))
    assert server.reason("readiness") == f"generation is paused ({mode})"
    kept, cancelled = Reader(server.stream([1], 60)), Reader(server.stream())
    wait_until(lambda: server.status().requests_in_flight == 3)
    assert failure(server.stream)[0] == "RESOURCE_EXHAUSTED"
    cancelled.call.cancel()
    wait_until(lambda: server.states() == ["paused"] * 2)
    holds_for(lambda: server.check("liveness") and server.states() == ["paused"] * 2, HANG + 0.5)
    assert server.metric("scheduler_queued_requests") == (2 if mode == "retract" else 1)
    assert server.stub.FlushCache(common.FlushCacheRequest()).success == (mode == "retract")
    with server.frozen("scheduler", 1):
        wait_until(lambda: server.states() == ["paused", "stalled"], STALL + 1)
    server.admin(calls.Continue())
    assert is_whole(stream)
    assert is_whole(kept)
    assert server.journal("request", while_paused=True) == []
    assert len(server.wait_ready(3).client_requests()) == 2


def test_the_route_aborts_by_default_as_sglangs_does(start):
    server = start("--open-admin", "on", script=SLOW)
    stream = begun(server, tokens=5000)
    said = {"message": "Generation paused successfully.", "status": "ok"}
    assert server.post("/pause_generation") == (200, said)
    (complete,) = stream.completes()
    assert (complete.finish_reason, list(complete.output_ids)) == ("abort", stream.tokens())
    assert not server.journal("control", name="Pause", mode="abort")
    for _ in range(2):
        assert server.post("/continue_generation", control_id="x")[1]["status"] == "ok"
    assert server.wait_ready(1).generate().completion_tokens == 4


def test_an_update_waits_for_running_requests_and_new_ones_wait_for_it(start):
    server = start("--workers", 2, ranks=2, script=SLOW)
    before = begun(server, data_parallel_rank=0)
    server.script(blocked=True)
    update = in_background(
        server.admin, calls.UpdateWeights(server.weights(7), weight_version="v2")
    )
    wait_until(lambda: server.history("control"))
    # The call has reached the request manager once a request for the idle rank has to wait.
    wait_until(
        lambda: Reader(server.stream(data_parallel_rank=1, timeout=stretched(0.3))).status() != "OK"
    )
    after = in_background(shift_of, server, data_parallel_rank=1)
    wait_until(lambda: server.metric("scheduler_queued_requests") == 1)
    server.script(blocked=False)
    assert (update.result(), after.result()) == ("the weights are updated", 7)
    assert is_whole(before)
    assert [each["name"] for each in server.journal("control", rank=1)] == [
        *("CheckWeights", "FlushCache", "UpdateWeights")
    ]
    assert weight_version(server) == "v2"
    assert server.metric("weights_info", weight_version="v2") == 1

    assert refusal(server, calls.UpdateWeights("/no/such/folder"))[0] == "INVALID_ARGUMENT"
    assert server.command_line("update-weights", server.weights(9)).returncode == 0
    server.kill()
    server.wait_ready(15)
    assert [shift_of(server, data_parallel_rank=rank) for rank in (0, 1)] == [9, 9]
    assert weight_version(server) == "v2"


def test_only_a_retracted_request_goes_on_under_new_weights(start):
    server = start(script=SLOW)
    stream, update = begun(server), calls.UpdateWeights(server.weights(7))
    server.admin(calls.Pause("in_place"))
    code, message = refusal(server, update)
    assert (code, message.endswith("Nothing has changed")) == ("FAILED_PRECONDITION", True)
    assert not server.journal("control", name="UpdateWeights")
    server.admin(calls.Pause("retract"))
    server.admin(update)
    assert server.status().paused == "retract"
    server.admin(calls.Continue())
    tokens, old = stream.completes()[0].output_ids, expected_tokens([1], 60)
    assert (tokens[0], tokens[-1]) == (old[0], old[-1] + 7)

    stream = begun(server, tokens=5000)
    server.admin(calls.UpdateWeights(server.weights(8), abort_all_requests=True, keep_pause=True))
    assert (stream.completes()[0].finish_reason, server.status().paused) == ("abort", "retract")


def test_an_update_that_requests_outlast_changes_nothing(start):
    server = start("--control-timeout", 0.5, script=SLOW)
    stream = begun(server, tokens=200)
    code, message = refusal(server, calls.UpdateWeights(server.weights(7)))
    assert (code, "1 requests still run" in message) == ("DEADLINE_EXCEEDED", True)
    assert shift_of(server) == 0
    assert is_whole(stream, tokens=200)


def test_ranks_that_differ_serve_nothing_until_they_are_mended(start):
    server = start(ranks=2)
    server.script(1, update_fails=True)
    for mend in (calls.RestartEngine(), calls.UpdateWeights(server.weights(7))):
        assert refusal(server, calls.UpdateWeights(server.weights(7)))[0] == "DATA_LOSS"
        assert server.reason("readiness").startswith(
            "ranks may hold different weights: failed on 1"
        )
        assert (server.check("liveness"), failure(server.stream)[0]) == (True, "UNAVAILABLE")
        is_restart = isinstance(mend, calls.RestartEngine)
        server.script(1, update_fails=is_restart)
        server.admin(mend)
        shifts = {shift_of(server.wait_ready(1), data_parallel_rank=rank) for rank in (0, 1)}
        assert shifts == {0 if is_restart else 7}

    for rank in (0, 1):
        server.script(rank, update_fails=True)
    assert refusal(server, calls.UpdateWeights(server.weights(8)))[0] == "FAILED_PRECONDITION"
    assert shift_of(server.wait_ready(1)) == 7


def test_a_pause_and_a_log_level_outlast_the_engine_and_the_worker(start):
    server = start(*SHORT_TIMEOUTS, script=SLOW)
    assert server.command_line("log-level", "debug").returncode == 0
    stream = begun(server)
    server.admin(calls.Pause())
    server.kill()
    wait_until(lambda: server.states() == ["paused"] and server.status().phase == "serving")
    made = len(stream.tokens())
    holds_for(lambda: len(stream.tokens()) == made, 0.3)
    server.admin(calls.Continue())
    assert is_whole(stream)
    assert len(server.journal("control", name="SetLogLevel", log_level="debug")) == 2

    server.admin(calls.Pause())
    os.kill(server.pids("worker")[0], signal.SIGKILL)
    wait_until(lambda: server.history("worker"))
    wait_until(lambda: server.check("liveness", server.address))
    waiting = Reader(type(server.stub)(server.connect()).Generate(generate_request([1], 60)))
    wait_until(lambda: server.status().requests_in_flight == 1)
    server.admin(calls.Continue())
    assert is_whole(waiting)


def test_a_restart_on_request_loses_nothing_and_spends_no_budget(start):
    server = start(script=SLOW)
    stream = begun(server, tokens=200)
    assert server.command_line("restart-engine").stdout.startswith("the engine is back after")
    assert server.check("readiness")
    assert is_whole(stream, tokens=200)
    assert server.status().recovery.restarts_left == 3
    assert server.metric("engine_restarts_total", cause="operator") == 1


def test_before_the_model_has_loaded_only_what_needs_no_engine_works(start):
    server = start(ready=False, markers=["loading"])
    assert refusal(server, calls.Pause())[0] == "UNAVAILABLE"
    assert refusal(server, calls.RestartEngine()) == (
        "FAILED_PRECONDITION",
        "the server is loading",
    )
    server.admin(calls.Cordon("not yet"))
    server.finish_loading()
    wait_until(lambda: server.check("startup"))
    assert server.reason("readiness") == "cordoned: not yet"
