"""Several workers behind one port, and their warm-ups."""

import itertools
import os
import pty
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from smg_grpc_servicer.proto import status_pb2
from smg_grpc_servicer.shm.names import args_segment_name, owner_key, warmup_lock_name
from tests.scripted.server import ENGINE
from tests.support.calls import completes, failure, generate_request
from tests.support.namespaces import needs_unshare, with_own_shm
from tests.support.server import CLI, ROOT, free_ports, run_cli
from tests.support.waiting import holds_until, wait_until


def stub_for_each_worker(server):
    """By pid. The kernel picks a worker for each connection, so connect until all are met."""
    pids, stubs = server.pids("worker"), {}

    def connections(pid):
        return {c.raddr for c in psutil.Process(pid).net_connections() if c.raddr}

    def meet_one():
        before = {pid: connections(pid) for pid in pids}
        stub = SglangSchedulerStub(server.connect())
        stub.GetModelInfo(pb.GetModelInfoRequest())
        stubs.update({pid: stub for pid in pids if connections(pid) - before[pid]})
        return len(stubs) == len(pids)

    wait_until(meet_one)
    return stubs


def warmups(server):
    return server.status_stub.GetWarmupStatus(
        status_pb2.GetWarmupStatusRequest(), wait_for_ready=True
    ).workers


def warmup_states(server):
    return sorted(worker.state for worker in warmups(server))


def lock_file(server):
    return Path("/tmp", warmup_lock_name(owner_key(server.process.pid)))


def test_abort_health_and_metrics_are_right_on_every_worker(start):
    server = start("--workers", 3, script={"step_time": 0.01})
    stubs = list(stub_for_each_worker(server).values())
    for streaming, aborting in itertools.pairwise([*stubs, stubs[0]]):
        wait_until(lambda stub=streaming: stub.HealthCheck(pb.HealthCheckRequest()).healthy)
        stream = streaming.Generate(generate_request(tokens=50_000, request_id="x"))
        next(stream)
        wait_until(
            lambda stub=aborting: stub.GetServerInfo(pb.GetServerInfoRequest()).active_requests == 1
        )
        aborting.Abort(pb.AbortRequest(request_id="x"))
        assert completes(stream)[0].finish_reason == "abort"
    wait_until(lambda: server.metric("rpcs_total", method="Generate", code="OK") == 3)


def test_a_dead_worker_takes_only_its_own_requests_and_is_replaced_once_warm(start):
    server = start("--workers", 2, script={"step_time": 0.01})
    (victim, doomed), (_, spared) = (
        (pid, stub.Generate(generate_request(tokens=50_000)))
        for pid, stub in stub_for_each_worker(server).items()
    )
    next(doomed), next(spared)
    server.script(admits=False)
    os.kill(victim, signal.SIGKILL)
    assert failure(list, doomed)[0] == "UNAVAILABLE"
    wait_until(lambda: warmup_states(server) == ["done", "running"])
    assert len(server.client_requests("abort")) == 1
    assert server.check("readiness")

    def listeners():
        sockets = (psutil.Process(pid).net_connections() for pid in server.pids("worker"))
        return sum(c.status == "LISTEN" for c in itertools.chain(*sockets))

    assert listeners() == 1
    server.script(admits=True)
    wait_until(lambda: warmup_states(server) == ["done", "done"])
    assert listeners() == 2
    assert spared.is_active()
    assert server.metric("worker_restarts_total") == 1


def test_replacements_back_off_and_the_port_stays_claimed(start, tmp_path):
    server = start()
    for delay in (0.25, 0.5, 1):
        os.kill(server.pids("worker")[0], signal.SIGKILL)
        wait_until(lambda delay=delay: f"replacing it in {delay} s" in server.log)
        assert (server.check("readiness"), server.check("liveness")) == (False, True)
        if delay == 1:
            other = free_ports(2)
            ports = ("--port", server.port, "--metrics-port", other, "--health-port", other + 1)
            assert (
                "(--port): it is in use"
                in run_cli("serve", "--model-path", tmp_path, *ports).stderr
            )
        server.wait_ready()


def test_a_frozen_worker_is_replaced(start):
    server = start("--workers", 2, "--stall-timeout", 0.7)
    with server.frozen("worker"):
        holds_until(
            lambda: server.check("readiness"), lambda: server.metric("worker_restarts_total")
        )
    assert "it had been silent for" in server.log


def test_attach_adds_a_worker_that_leaves_gracefully(start):
    server = start(script={"step_time": 0.01})
    attached = subprocess.Popen([*CLI, "attach", str(server.process.pid)])
    try:
        wait_until(lambda: warmup_states(server) == ["done", "done"])
        stream = stub_for_each_worker(server)[attached.pid].Generate(generate_request(tokens=80))
        next(stream)
        attached.terminate()
        assert completes(stream)[0].completion_tokens == 80
        assert attached.wait(10) == 0
    finally:
        attached.kill()
    wait_until(lambda: warmup_states(server) == ["done"])
    assert Path("/dev/shm", args_segment_name(server.process.pid)).exists()
    assert server.metric("worker_restarts_total") == 0
    assert "no server has pid" in run_cli("attach", os.getpid()).stderr


@pytest.mark.parametrize("kill_the_holder", [False, True])
def test_four_warm_ups_run_one_at_a_time(start, kill_the_holder):
    flags = ("--workers", 4, "--warmup-batch-sizes", "", "--warmup-prompt-lengths", "100")
    server = start(*flags, ready=False, script={"admits": False, "step_time": 0.02})
    wait_until(lambda: warmup_states(server) == ["queued"] * 3 + ["running"], 30)
    wait_until(lambda: server.journal("request", "w"))
    inode = lock_file(server).stat().st_ino
    assert all(server.check("liveness", server.address) for _ in range(20))
    assert server.metric("warmup_state", state="queued") == 3
    if kill_the_holder:
        holder = next(worker.worker for worker in warmups(server) if worker.state == "running")
        os.kill(server.pids("worker")[holder], signal.SIGKILL)
        wait_until(lambda: len(server.journal("request", "w")) == 2)
    server.script(admits=True)
    server.wait_ready()
    assert warmup_states(server) == ["done"] * 4
    assert sorted(worker.steps_done for worker in warmups(server)) == [1, 1, 1, 2]
    assert sum(worker.queue_wait_seconds > 0.1 for worker in warmups(server)) >= 3
    changes = [
        {"request": 1, "end": -1}.get(entry["event"], 0) for entry in server.journal(prefix="w")
    ]
    assert max(itertools.accumulate(changes)) == 1
    assert len(server.journal("request", "w", prompt_tokens=100)) == 1
    assert server.metric("tokens_total") == server.metric("rpcs_total") == 0
    lock = lock_file(server)
    assert lock.stat().st_ino == inode
    server.process.terminate()
    server.wait_exit()
    assert not lock.exists()


def test_deleting_the_lock_file_lets_nobody_warm_up_beside_the_holder(start):
    server = start("--workers", 2, ready=False, script={"admits": False})
    wait_until(lambda: warmup_states(server) == ["queued", "running"], 30)
    lock_file(server).unlink()
    waiter = next(worker.worker for worker in warmups(server) if worker.state == "queued")
    os.kill(server.pids("worker")[waiter], signal.SIGKILL)
    wait_until(lambda: server.metric("worker_restarts_total") == 1)
    wait_until(lambda: warmups(server)[waiter].queue_wait_seconds > 0.5)
    assert len(server.journal("request", "w")) == 1
    server.script(admits=True)
    server.wait_ready()


def test_one_worker_warms_every_rank_without_a_lock_file(start):
    server = start(ranks=2)
    assert {request["rank"] for request in server.journal("request", "w")} == {0, 1}
    assert not lock_file(server).exists()


def test_skipping_the_warm_up_opens_no_lock_file(start):
    server = start("--workers", 2, "--skip-server-warmup")
    assert (warmup_states(server), server.journal("request", "w")) == (["skipped"] * 2, [])
    assert not lock_file(server).exists()


def test_the_ladder_stops_at_its_budget(start):
    server = start(
        "--warmup-prompt-lengths",
        "640,1280,2560",
        "--warmup-batch-sizes",
        "",
        "--warmup-budget",
        0.1,
        script={"step_time": 0.02},
    )
    assert [request["prompt_tokens"] for request in server.journal("request", "w")] == [8, 640]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ({"fail_prefix": "w"}, "scripted failure"),
        ({"admits": False}, "step 1 of 2 had not finished at the --warmup-timeout of 0.5 s"),
    ],
)
def test_a_failed_warm_up_is_never_ready(start, script, cause):
    server = start("--warmup-timeout", 0.5, ready=False, script=script)
    holds_until(lambda: not server.check("startup"), lambda: server.process.poll() is not None)
    assert server.process.returncode == 1
    assert server.log.endswith(f"error: warm-up failed: {cause}\n")


def test_a_replacements_failed_warm_up_shows_and_spares_the_others(start):
    server = start("--workers", 2)
    server.script(fail_prefix="w")
    os.kill(server.pids("worker")[1], signal.SIGKILL)
    wait_until(lambda: warmups(server)[1].error == "scripted failure")
    wait_until(lambda: 'error="scripted failure"' in server.scrape())
    assert server.check("readiness")
    server.script(fail_prefix=None)
    wait_until(lambda: warmup_states(server) == ["done", "done"])


def test_a_terminal_shows_a_progress_bar(tmp_path):
    (tmp_path / "script-0.json").write_text('{"step_time": 0.05}')
    ours, theirs = pty.openpty()
    command = [
        *CLI,
        "serve",
        "--engine",
        ENGINE,
        "--model-path",
        tmp_path,
        "--port",
        str(free_ports()),
    ]
    with subprocess.Popen(
        command, stderr=theirs, env={**os.environ, "TERM": "xterm", "PYTHONPATH": str(ROOT)}
    ) as process:
        os.close(theirs)
        screen = b""
        try:
            while b"INFO serving" not in screen:
                screen += os.read(ours, 4096)
        finally:
            process.terminate()
    os.close(ours)
    assert b"warming up" in screen
    assert b"50%" in screen


def test_the_shm_namespace_is_described(start):
    server = start()
    shm = server.status_stub.GetShmNamespace(status_pb2.GetShmNamespaceRequest())
    namespace = os.stat("/proc/self/ns/pid").st_ino
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    assert (shm.pid_namespace, shm.pid) == (namespace, server.process.pid)
    assert shm.args_segment == f"multi_tokenizer_args_{namespace}_{server.process.pid}"
    assert shm.shm_namespace_id == f"{boot_id}:{os.stat('/dev/shm').st_dev}"
    assert (shm.segments_owned, 0 < shm.free_bytes <= shm.size_bytes) == (1, True)
    assert server.metric(
        "shm_namespace_info", args_segment=shm.args_segment, pid_namespace=namespace
    )
    info = server.stub.GetServerInfo(pb.GetServerInfoRequest())
    assert info.scheduler_info["shm_namespace_id"] == shm.shm_namespace_id


@needs_unshare
def test_a_small_shm_gets_a_warning(start):
    server = start(command=(*with_own_shm("64m"), *CLI, "serve"))
    assert "/dev/shm is small (64 of 64 MiB free)" in server.log
