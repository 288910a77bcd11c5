"""The server's verdicts stay right, and its workers replaced, whatever goes on around it."""

import contextlib
import fcntl
import os
import resource
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from smg_grpc_servicer.instance import temp_dir
from smg_grpc_servicer.proto.status_pb2 import GetShmNamespaceRequest, WatchStatusRequest
from tests.contract.conftest import HANG, SHORT_TIMEOUTS
from tests.support.calls import completes
from tests.support.namespaces import needs_unshare, with_own_shm
from tests.support.readers import in_background
from tests.support.server import CLI, free_ports, nothing_left_of
from tests.support.waiting import holds_for, holds_until, wait_until

FEW_DESCRIPTORS = ("sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *CLI, "serve")
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"


def replace_the_worker(server):
    (old,) = server.pids("worker")
    os.kill(old, signal.SIGKILL)
    return lambda: server.pids("worker") not in ([], [old]) and server.check("readiness")


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))


@pytest.mark.usefixtures("many_descriptors")
@pytest.mark.timed
def test_idle_connections_do_not_keep_probes_out(start):
    server = start(command=FEW_DESCRIPTORS)
    for offset, greeting in ((1, b""), (1, b"GET /"), (2, b""), (2, HTTP2_GREETING)):
        with contextlib.ExitStack() as idle:
            for count in range(1, 1101):
                address = ("127.0.0.1", server.port + offset)
                idle.enter_context(socket.create_connection(address)).sendall(greeting)
                # Opened all at once, they would be a queue before the probe, and not idle.
                if count % 100 == 0:
                    assert server.check("liveness"), (offset, greeting, count)
                    assert server.scrape()
            holds_for(lambda: server.check("liveness") and server.scrape(), 0.5)
    assert "Traceback" not in server.log


@pytest.mark.timed
def test_a_thousand_watchers_do_not_delay_probes(start):
    server = start()
    health = health_pb2_grpc.HealthStub(server.health_channel)
    watchers = [server.status_stub.WatchStatus(WatchStatusRequest()) for _ in range(1000)]
    watchers += [health.Watch(health_pb2.HealthCheckRequest()) for _ in range(1000)]
    for watcher in watchers:
        next(watcher)
    supervisor = server.supervisor()
    cpu = sum(supervisor.cpu_times()[:2])
    holds_for(lambda: server.check("liveness"), 2)
    assert sum(supervisor.cpu_times()[:2]) - cpu < 1
    assert next(watchers[999]).phase == "serving"


@pytest.mark.timed
def test_no_scrape_or_body_delays_a_probe(start):
    server = start()
    post = b"POST /cordon HTTP/1.1\r\nHost: x\r\n"
    requests = [
        b"GET /metrics HTTP/1.1\r\nHost: x\r\nAccept-Encoding: gzip\r\n\r\n",
        post + b"Content-Length: 8388608\r\n\r\n" + bytes(8 << 20),
        # The costliest to parse.
        post + b"Transfer-Encoding: chunked\r\n\r\n" + b"1\r\n \r\n" * 5000 + b"0\r\n\r\n",
    ]

    def status_of(request):
        with socket.create_connection(("127.0.0.1", server.port + 1), 120) as client:
            client.sendall(request)
            return int(client.makefile("rb").read().split()[1])

    answers = [in_background(status_of, request) for request in requests * 20]
    holds_until(lambda: server.check("liveness"), lambda: all(each.done() for each in answers))
    assert [answer.result() for answer in answers] == [200, 400, 403] * 20
    assert "Traceback" not in server.log


def test_an_unread_log_costs_lines_and_nothing_else(start, tmp_path):
    os.mkfifo(tmp_path / "log")
    with open(os.open(tmp_path / "log", os.O_RDWR | os.O_NONBLOCK), "r+b", 0) as pipe:
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)
        command = ("sh", "-c", f'exec "$@" 2>{tmp_path}/log', "sh", *CLI, "serve")
        server = start(*SHORT_TIMEOUTS, command=command)
        while pipe.write(b"."):
            pass
        with server.frozen("scheduler"):
            wait_until(lambda: server.states() == ["stalled"])
            holds_for(lambda: server.check("liveness"), 0.5)
        server.wait_ready()
        server.script(log_lines=2500)
        wait_until(lambda: server.metric("log_lines_dropped_total") >= 499)
        assert server.generate().completion_tokens == 4
        with nothing_left_of(server):
            server.process.terminate()
            assert server.wait_exit(8) == 0


@pytest.mark.parametrize("busy", [False, True])
def test_a_pause_of_the_whole_tree_is_held_against_nobody(start, busy):
    server = start(*SHORT_TIMEOUTS, script={"step_time": 0.01})
    stream = server.stream(tokens=100 if busy else 1)
    next(stream)
    watch = health_pb2_grpc.HealthStub(server.channel).Watch(
        health_pb2.HealthCheckRequest(service="liveness")
    )
    next(watch)
    family = server.family()
    for process in family:
        process.suspend()
    holds_for(lambda: family[0].status() != psutil.STATUS_ZOMBIE, HANG + 1)
    # The judges first, and a probe before those whom they judge.
    family[0].resume()
    assert server.check("liveness")
    for process in family[1:]:
        process.resume()
    holds_for(lambda: server.check("readiness") and server.check("liveness", server.address), 1.5)
    assert completes(stream)
    assert ("fails" in server.log, server.metric("worker_restarts_total")) == (False, 0)
    server.process.kill()
    with pytest.raises(grpc.RpcError):
        next(watch)


def test_a_worker_that_loses_its_link_to_the_manager_is_replaced(start):
    server = start("--stall-timeout", 2)
    (old,) = server.pids("worker")
    server.script(drops_workers=True)
    wait_until(lambda: server.pids("worker") not in ([], [old]) and server.check("readiness"))
    wait_until(lambda: server.check("readiness", server.address))
    assert server.generate().completion_tokens == 4
    assert "lost its link to the request manager; replacing it" in server.log


def test_a_respawn_that_fails_is_tried_again(start):
    server = start()
    supervisor = server.supervisor()
    limits = supervisor.rlimit(psutil.RLIMIT_NOFILE)
    is_replaced = replace_the_worker(server)
    supervisor.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    wait_until(lambda: "cannot start worker 0: [Errno 24]" in server.log)
    supervisor.rlimit(psutil.RLIMIT_NOFILE, limits)
    wait_until(is_replaced)


def test_workers_are_replaced_after_a_cleaner_has_removed_our_files(start):
    server = start()
    runtime_dir = Path(temp_dir(), f"smg-servicer-{server.status().instance_id}")
    shm = server.status_stub.GetShmNamespace(GetShmNamespaceRequest())
    Path("/dev/shm", shm.args_segment).unlink()
    shutil.rmtree(runtime_dir)
    wait_until(replace_the_worker(server), 20)
    wait_until(lambda: server.check("readiness", server.address))
    assert server.generate().completion_tokens == 4
    server.process.terminate()
    assert server.wait_exit() == 0
    assert not runtime_dir.exists()
    assert not Path("/dev/shm", shm.args_segment).exists()


def test_sighup_drains_unless_it_is_ignored(start):
    # The tests themselves may run under nohup.
    command = ("env", "--default-signal=HUP", *CLI, "serve")
    server = start(script={"step_time": 0.01}, command=command)
    stream = server.stream(tokens=100)
    next(stream)
    with nothing_left_of(server):
        for _ in range(2):
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: server.status().phase == "draining")
        assert completes(stream)[0].completion_tokens == 100
        assert server.wait_exit() == 0
    under_nohup = start(command=("nohup", *CLI, "serve"))
    under_nohup.process.send_signal(signal.SIGHUP)
    holds_for(lambda: under_nohup.check("readiness"), 0.5)


@needs_unshare
def test_a_read_only_shm_gives_one_line(tmp_path):
    command = [*with_own_shm("600m,ro"), *CLI, "serve", tmp_path, "--port", str(free_ports())]
    result = subprocess.run(command, capture_output=True, text=True, timeout=20)
    assert result.returncode == 1
    assert result.stderr.startswith("error: cannot write /dev/shm/multi_tokenizer_args_")
    assert result.stderr.endswith(": Read-only file system\n")
