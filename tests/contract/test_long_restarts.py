"""Restarts that take long, or meet a standby, a disk or a load that is not as it should be."""

import contextlib
import resource
import shutil
import socket
from pathlib import Path

import psutil
import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.instance import temp_dir
from smg_grpc_servicer.ipc import calls
from tests.contract.conftest import OPEN_ADMIN
from tests.contract.test_hostile_surroundings import HTTP2_GREETING
from tests.contract.test_recovery import IMAGE, SLOW, begun, hold_the_next_load, is_whole
from tests.scripted.scheduler import expected_tokens
from tests.support.calls import failure
from tests.support.readers import Reader
from tests.support.server import CLI, files_of, is_running, nothing_left_of, run_cli
from tests.support.waiting import holds_for, holds_until, wait_until

QUEUE = ("--queue-while-recovering", "on")


def test_timeouts_follow_the_start_and_a_restart_tells_its_step(start):
    server = start("--least-restart-timeout", 0.5, markers=["loading"], ready=False, script=SLOW)
    wait_until(lambda: server.status().phase_age_seconds > 3)
    server.finish_loading()
    limits = server.wait_ready(30).status().timeouts
    assert (limits.restart_seconds > 6, limits.resume_seconds) == (True, 2 * limits.restart_seconds)
    assert f"timeouts: restart {limits.restart_seconds:.0f} s" in server.log
    stream = begun(server)
    hold_the_next_load(server)
    server.kill()
    wait_until(lambda: server.status().recovery.step_seconds > 1)
    shown = run_cli("status", server.health_address).stdout
    server.finish_loading()
    assert is_whole(stream)
    assert "into its step: loading, which should take about" in " ".join(shown.split())
    assert "Timeouts: restart" in shown
    assert "restart: loading, which should take about" in server.log
    assert server.wait_ready(15).status().recovery.step == ""


@pytest.mark.parametrize("is_needed", [False, True])
def test_a_frozen_standby_is_replaced(start, is_needed):
    server = start("--stall-timeout", 2, script=SLOW).wait_standby()
    standby, stream = psutil.Process(*server.pids("standby")), begun(server, tokens=100)
    standby.suspend()
    if is_needed:
        server.kill()
    wait_until(lambda: not is_running(standby))
    assert is_whole(stream, tokens=100)
    assert "the standby has not answered for 2 s" in server.log
    assert server.wait_ready(15).wait_standby().status().recovery.restarts == is_needed


def test_new_requests_wait_for_a_restart_behind_a_ready_server(start):
    flags = (*QUEUE, "--max-paused-requests", 4, "--vision", *OPEN_ADMIN)
    server = start(*flags, "--log-requests", script=SLOW)
    server.admin(calls.UpdateWeights(server.weights(0)))
    earlier = begun(server, tokens=100)
    hold_the_next_load(server)
    server.script(update_blocked=True)
    server.kill()
    wait_until(lambda: server.metric("requests_held") == 1)
    queued = Reader(server.stream([1], 60, sampling={"n": 2}, mm_inputs=IMAGE))
    aborted, cancelled = Reader(server.stream(request_id="mine")), server.stream()
    wait_until(lambda: server.metric("requests_held") == 4)
    assert failure(server.stream)[0] == "RESOURCE_EXHAUSTED"
    server.stub.Abort(pb.AbortRequest(request_id="mine"))
    assert aborted.completes()[0].finish_reason == "abort"
    cancelled.cancel()
    wait_until(lambda: server.metric("requests_held") == 2)
    server.finish_loading()

    def is_ready():
        return (
            server.check("readiness") and server.stub.HealthCheck(pb.HealthCheckRequest()).healthy
        )

    holds_until(is_ready, lambda: len(server.journal("control", name="UpdateWeights")) == 2)
    during_the_restore = Reader(server.stream([1], 60))
    holds_until(is_ready, lambda: server.metric("requests_held") == 3)
    server.script(update_blocked=False)
    holds_until(is_ready, lambda: earlier.done and queued.done and during_the_restore.done)
    assert is_whole(earlier, tokens=100)
    assert is_whole(queued, samples=2)
    assert is_whole(during_the_restore)
    assert not [path for path in files_of(server.status().instance_id) if "image" in path.name]
    assert "Traceback" not in server.log


def test_the_queue_yields_to_a_cordon_a_timeout_a_conviction_and_a_drain(start):
    server = start(*QUEUE, "--resume-timeout", 4, script=SLOW | {"crashes_on": 777})
    hold_the_next_load(server)
    server.kill()
    assert failure(server.stream)[1].endswith("--resume-timeout of 4 s")
    server.admin(calls.Cordon())
    wait_until(lambda: server.check("readiness", server.address) is False)
    assert failure(server.stream)[1] == "cordoned"
    server.admin(calls.Uncordon())
    server.finish_loading()
    wait_until(lambda: server.status().phase == "serving")

    hold_the_next_load(server)
    guilty = Reader(server.stream([777]))
    server.wait_restarts(2)
    copy, innocent = Reader(server.stream([777])), Reader(server.stream([1], 60))
    wait_until(lambda: server.metric("requests_held") == 3)
    server.process.terminate()
    server.finish_loading()
    assert (guilty.status(), copy.status()) == ("INVALID_ARGUMENT",) * 2
    assert is_whole(innocent)
    assert server.wait_exit() == 0
    assert server.log.count("ended the engine") == 1


def test_the_queue_needs_restarts(tmp_path):
    result = run_cli("serve", tmp_path, *QUEUE, "--engine-restarts", 0)
    assert result.stderr == "error: --queue-while-recovering on needs --engine-restarts above 0\n"


def test_no_engine_starts_before_the_weight_cache_which_outlives_it(start):
    server = start("--weight-cache-mode", "daemon", markers=["caching"], ready=False, script=SLOW)
    wait_until(lambda: server.pids("weight-cache") and server.pids("manager"))
    holds_for(lambda: not server.pids("scheduler"), 2)
    (server.model / "caching").unlink()
    (daemon,), stream = server.wait_ready(30).pids("weight-cache"), begun(server, tokens=200)
    # The daemon's weights are what the next engine gets, whatever the folder has by then.
    (server.model / "model.safetensors").touch()
    server.kill()
    assert is_whole(stream, tokens=200)
    assert server.pids("weight-cache") == [daemon]
    stream = begun(server, tokens=200)
    (server.model / "model.safetensors").unlink()
    server.kill("weight-cache")
    assert is_whole(stream, tokens=200)
    assert server.pids("weight-cache") not in ([], [daemon])
    with nothing_left_of(server):
        server.process.terminate()
        assert server.wait_exit() == 0


def test_a_culprit_is_found_after_a_cleaner_has_removed_the_runtime_folder(start):
    server = start("--enable-metrics", script=SLOW | {"crashes_on": 777}).wait_standby()
    innocent = begun(server, tokens=200)
    shutil.rmtree(Path(temp_dir(), f"smg-servicer-{server.status().instance_id}"))
    assert failure(server.stream, [777])[0] == "INVALID_ARGUMENT"
    assert is_whole(innocent, tokens=200)
    assert server.status().recovery.restarts == 2


@pytest.mark.parametrize("option", ["-Sn", "-n"], ids=["soft", "hard"])
def test_connections_leave_a_restart_its_descriptors(start, option):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    command = ("sh", "-c", f'ulimit {option} 1024 && exec "$@"', "sh", *CLI, "serve")
    server = start(command=command, script=SLOW)
    stream = begun(server, tokens=400)
    with contextlib.ExitStack() as idle:
        for _ in range(1100):
            connection = idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            with contextlib.suppress(OSError):
                connection.sendall(HTTP2_GREETING)
                connection.recv(1)
        assert bool(server.check("readiness", server.address)) == (option == "-Sn")
        server.kill()
        assert is_whole(stream, tokens=400)
    wait_until(lambda: server.check("readiness", server.address))


@pytest.mark.timed
def test_long_prompts_are_held_and_sent_again_by_a_worker_that_goes_on_answering(start):
    hold_and_resend(start("--stall-timeout", 1, "--hang-timeout", 900, "--no-journal"), 400)


def hold_and_resend(server, count):
    server.script(admits=False, wait=False)
    prompt = [7] * 99_000
    request = pb.GenerateRequest(
        tokenized={"input_ids": prompt}, sampling_params={"max_new_tokens": 1}
    )
    generate = server.channel.unary_stream(
        "/sglang.grpc.scheduler.SglangScheduler/Generate",
        response_deserializer=pb.GenerateResponse.FromString,
    )
    streams, encoded = [], request.SerializeToString()
    while len(streams) < count:
        streams += [generate(encoded) for _ in range(min(50, count - len(streams)))]
        wait_until(lambda sent=streams: server.metric("requests_in_flight") == len(sent))
    server.kill()
    server.script(admits=True, prefill_chunk=100_000, wait=False)

    def has_resumed():
        return server.metric("requests_resumed_total") == count

    holds_until(lambda: server.check("liveness", server.address), has_resumed, 600)
    first = expected_tokens(prompt, 1)
    assert all(list(stream)[-1].complete.output_ids == first for stream in streams)
    assert server.metric("worker_restarts_total") == 0
