"""Starting, dying and draining."""

import os
import signal
import socket
import time
from pathlib import Path

import grpc
import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.proto.status_pb2 import GetStatusRequest
from smg_grpc_servicer.proto.status_pb2_grpc import StatusStub
from tests.contract.conftest import NO_RESTARTS, SHORT_TIMEOUTS, SMALL_WINDOW
from tests.support.calls import completes, failure, generate_request
from tests.support.fair_time import fair_time
from tests.support.readers import Reader
from tests.support.server import files_of, free_ports, is_running, nothing_left_of, run_cli
from tests.support.waiting import holds_until, wait_until

SERVICES = ("liveness", "startup", "readiness", "sglang.grpc.scheduler.SglangScheduler", "")


def answers(server):
    on_health_port = [server.check(name) for name in SERVICES]
    wait_until(lambda: [server.check(name, server.address) for name in SERVICES] == on_health_port)
    return on_health_port


def test_health_through_the_phases(start):
    server = start("--drain-delay", 30, ready=False, markers=["loading"], script={"blocked": True})
    wait_until(lambda: server.check("liveness", server.address))
    for phase, reason in (("loading", "the model is loading"), ("warming", "warm-up is running")):
        wait_until(lambda phase=phase: server.metric("phase", phase=phase))
        assert answers(server) == [True, False, False, False, False]
        refusal = ("UNAVAILABLE", reason)
        wait_until(
            lambda refusal=refusal: (
                failure(server.stub.HealthCheck, pb.HealthCheckRequest()) == refusal
            )
        )
        assert failure(server.stream) == refusal
        (server.model / "loading").unlink(missing_ok=True)
    assert server.states() == ["starting"]
    server.script(blocked=False)
    server.wait_ready()
    assert answers(server) == [True] * 5
    assert server.stub.HealthCheck(pb.HealthCheckRequest()).healthy
    server.process.terminate()
    wait_until(lambda: server.status().phase == "draining", 0.5)
    assert answers(server) == [True, True, False, False, False]
    assert not server.stub.HealthCheck(pb.HealthCheckRequest()).healthy


@pytest.mark.parametrize(
    ("ranks", "role", "end", "cause"),
    [
        (1, "scheduler", signal.SIGKILL, "scheduler dp0 tp0 pp0 (pid {}) was killed by SIGKILL"),
        (1, "scheduler", 0, "scheduler dp0 tp0 pp0 (pid {}) exited with code 0"),
        (2, "scheduler", signal.SIGSEGV, "scheduler dp1 tp0 pp0 (pid {}) was killed by SIGSEGV"),
        (2, "scheduler", 0, "scheduler dp1 tp0 pp0 (pid {}) exited with code 0"),
        (
            2,
            "controller",
            signal.SIGUSR1,
            "data-parallel controller (pid {}) was killed by SIGUSR1",
        ),
        (2, "manager", signal.SIGKILL, "request manager (pid {}) was killed by SIGKILL"),
    ],
)
def test_a_death_ends_the_server_and_is_named(start, ranks, role, end, cause):
    server = start(*NO_RESTARTS, ranks=ranks, script={"step_time": 0.01})
    stream = server.stream(tokens=50_000, data_parallel_rank=0)
    next(stream)
    victim = server.pids(role)[-1]
    with nothing_left_of(server):
        if end:
            os.kill(victim, end)
        else:
            server.script(ranks - 1, wait=False, exit_code=0)
        died_at = fair_time()
        assert failure(list, stream)[0] == "UNAVAILABLE"
        wait_until(lambda: not server.check("readiness"))
        assert fair_time() - died_at < 1
        assert server.wait_exit() == 1
    assert server.log.endswith(f"error: {cause.format(victim)}\n")


def test_a_follower_watches_its_own_processes(start):
    server = start("--node-rank", 1)
    assert server.metric("phase", phase="serving") == 1
    assert (server.pids("worker"), server.check("liveness", server.address)) == ([], None)
    os.kill(server.pids("scheduler")[0], signal.SIGKILL)
    assert server.wait_exit() == 1


def test_a_draining_follower_waits_for_node_0(start):
    server = start("--node-rank", 1)
    server.process.terminate()
    holds_until(lambda: server.check("liveness"), lambda: server.status().phase_age_seconds > 1)
    server.script(wait=False, exit_code=0)
    assert server.wait_exit() == 0


def test_a_draining_follower_does_not_wait_for_a_node_0_that_is_gone(start):
    with socket.create_server(("127.0.0.1", 0)) as leader:
        flags = ("--node-rank", 1, "--rendezvous-port", leader.getsockname()[1])
        server = start(*flags, *SHORT_TIMEOUTS, "--drain-timeout", 600)
        server.process.terminate()
        wait_until(lambda: server.status().phase == "draining")
        holds_until(lambda: server.check("liveness"), lambda: server.status().phase_age_seconds > 2)
    assert server.wait_exit(10) == 0
    assert "node 0 is gone" in server.log


def test_a_client_that_does_not_read_holds_up_no_drain(start):
    server = start(*SHORT_TIMEOUTS, "--drain-timeout", 600, script={"step_time": 0.01})
    stub = type(server.stub)(server.connect(options=SMALL_WINDOW))
    unread = stub.Generate(
        generate_request(tokens=90_000, return_logprob=True, top_logprobs_num=99)
    )
    next(unread)
    read = Reader(server.stream(tokens=500))
    wait_until(lambda: read.responses)
    server.process.terminate()
    assert server.wait_exit(20) == 0
    assert read.completes()[0].completion_tokens == 500
    assert failure(list, unread)[0] == "UNAVAILABLE"


@pytest.mark.parametrize("whom", ["the supervisor", "every process", "every process, it last"])
def test_sigterm_accepts_for_the_delay_and_lets_streams_finish(start, whom):
    server = start("--drain-delay", 1, "--workers", 2, ranks=2, script={"step_time": 0.01})
    family = server.wait_standby().family()
    long = server.stream(tokens=250)
    next(long)
    with nothing_left_of(server):
        signalled_at = time.monotonic()
        for process in {"the supervisor": family[:1], "every process": family}.get(
            whom, family[::-1]
        ):
            process.terminate()
        wait_until(lambda: server.check("readiness") is False, 0.5)

        def is_refused():
            try:
                return not server.generate(tokens=1)
            except grpc.RpcError:
                return True

        holds_until(
            lambda: server.check("liveness") and server.check("liveness", server.address),
            is_refused,
        )
        assert time.monotonic() - signalled_at >= 1
        assert failure(server.stream) == ("UNAVAILABLE", "the server is draining")
        assert completes(long)[0].completion_tokens == 250
        assert server.wait_exit() == 0
    warnings = [line for line in server.log.splitlines() if "WARNING" in line]
    assert [line for line in warnings if 'outcome="refused"' not in line] == []


def test_streams_past_the_drain_timeout_end_unavailable(start):
    server = start("--drain-timeout", 0.5, script={"step_time": 0.01})
    stream = server.stream(tokens=50_000)
    next(stream)
    server.process.terminate()
    assert failure(list, stream) == ("UNAVAILABLE", "the server has shut down")
    assert server.wait_exit(5) == 0


def test_sigterm_while_loading_does_not_wait(start):
    server = start("--drain-delay", 60, ready=False, markers=["loading"])
    wait_until(lambda: server.pids("scheduler"))
    with nothing_left_of(server):
        server.process.terminate()
        assert server.wait_exit(3) == 0


def test_sigterm_while_hung_is_bounded(start):
    server = start(*NO_RESTARTS, *SHORT_TIMEOUTS, "--drain-timeout", 0.5)
    with server.frozen("scheduler"), nothing_left_of(server):
        stream = server.stream()
        wait_until(lambda: server.states() == ["hung"])
        server.process.terminate()
        assert failure(list, stream)[0] == "UNAVAILABLE"
        assert server.wait_exit(6) == 0


def test_a_second_signal_exits_now(start):
    server = start("--drain-delay", 60)
    with nothing_left_of(server):
        server.process.terminate()
        wait_until(lambda: server.status().phase == "draining")
        server.process.terminate()
        assert server.wait_exit(2) == 128 + signal.SIGTERM


@pytest.mark.parametrize("loading", [False, True])
def test_nothing_survives_the_supervisor_and_the_next_start_sweeps(start, loading):
    neighbour = start()
    neighbours_files = files_of(neighbour.status().instance_id)
    server = start("--workers", 2, ranks=2, ready=not loading, markers=["loading"] * loading)
    wait_until(lambda: len(server.pids("scheduler")) == 2)
    family, instance_id = server.family(), server.status().instance_id
    leftover = Path(f"/dev/shm/sglang_loads_{instance_id}_0.shm")
    leftover.touch()
    for process in family[1:]:
        process.suspend()
    server.process.kill()
    wait_until(lambda: not any(map(is_running, family)), 2)
    start()
    assert files_of(instance_id) == []
    assert files_of(neighbour.status().instance_id) == neighbours_files
    assert neighbour.generate().completion_tokens == 4


def test_a_model_that_does_not_load(start):
    server = start(ready=False, markers=["unloadable"])
    assert server.wait_exit() == 1
    assert server.log.endswith("\nerror: the scripted model does not load\n")


@pytest.mark.parametrize(
    ("offset", "flag"), [(0, "--port"), (1, "--metrics-port"), (2, "--health-port")]
)
def test_a_busy_port(tmp_path, offset, flag):
    port = free_ports()
    with socket.create_server(("127.0.0.1", port + offset), reuse_port=True):
        result = run_cli("serve", "--model-path", tmp_path, "--port", port)
    expected = f"error: cannot listen on 127.0.0.1:{port + offset} ({flag}): it is in use\n"
    assert (result.returncode, result.stderr) == (1, expected)


def test_a_wrong_model_path():
    result = run_cli("serve", "--model-path", "/no/such/model")
    assert (result.returncode, result.stderr) == (
        1,
        "error: --model-path /no/such/model does not exist\n",
    )


def test_side_ports_that_the_kernel_chooses_or_that_are_off(start):
    """On neighbouring ports, as `smg serve` puts them."""
    port = free_ports(2)
    chosen, without = (
        start(*("--port", at, "--metrics-port", how, "--health-port", how), port=at, ready=False)
        for at, how in ((port, 0), (port + 1, "off"))
    )
    for server in (chosen, without):
        wait_until(lambda server=server: server.check("readiness", server.address))
        assert server.generate().completion_tokens == 4
    status = StatusStub(chosen.channel).GetStatus(GetStatusRequest())
    chosen.metrics_url = f"http://127.0.0.1:{status.metrics_port}"
    assert chosen.metric("phase", phase="serving") == 1
    assert chosen.check("liveness", f"127.0.0.1:{status.health_port}")
    assert f"health is on 127.0.0.1:{status.health_port} " in chosen.log
    listeners = [each for each in without.family()[0].net_connections() if each.status == "LISTEN"]
    assert (listeners, "health is off and metrics off" in without.log) == ([], True)
