"""grpc.health.v1, the Status service, and the commands that read them."""

import json
import subprocess
import sys

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from smg_grpc_servicer.proto import status_pb2
from tests.support.calls import failure
from tests.support.server import CLI, free_ports, run_cli
from tests.support.waiting import wait_until

Response = health_pb2.HealthCheckResponse


@pytest.mark.parametrize("port", ["channel", "health_channel"])
def test_check_watch_and_list(start, port):
    server = start("--stall-timeout", 1)
    stub = health_pb2_grpc.HealthStub(getattr(server, port))
    unknown = health_pb2.HealthCheckRequest(service="nobody")
    assert failure(stub.Check, unknown)[0] == "NOT_FOUND"
    watching_unknown = stub.Watch(unknown, timeout=30)
    watching = stub.Watch(health_pb2.HealthCheckRequest(service="readiness"), timeout=30)
    assert next(watching_unknown).status == Response.SERVICE_UNKNOWN
    assert next(watching).status == Response.SERVING
    with server.frozen("scheduler"):
        assert next(watching).status == Response.NOT_SERVING
        listed = stub.List(health_pb2.HealthListRequest()).statuses
    assert {name: listed[name].status == Response.SERVING for name in listed} == {
        **dict.fromkeys(("", "liveness", "startup"), True),
        **dict.fromkeys(("readiness", "sglang.grpc.scheduler.SglangScheduler"), False),
    }
    assert next(watching).status == Response.SERVING
    assert watching_unknown.is_active()


def test_a_watcher_on_the_serving_port_hears_of_a_frozen_supervisor(start):
    server = start("--stall-timeout", 1)
    watching = health_pb2_grpc.HealthStub(server.channel).Watch(
        health_pb2.HealthCheckRequest(), timeout=10
    )
    assert next(watching).status == Response.SERVING
    with server.frozen("supervisor"):
        assert next(watching).status == Response.NOT_SERVING


def test_watch_status_follows_a_rank(start):
    server = start("--stall-timeout", 1, ranks=2)
    statuses = server.status_stub.WatchStatus(status_pb2.WatchStatusRequest(), timeout=10)
    with server.frozen("scheduler", 1):
        status = next(each for each in statuses if each.ranks[1].state == "stalled")
    healthy, stalled = status.ranks
    assert stalled.progress_age_seconds >= 1 > healthy.progress_age_seconds
    assert stalled.signal_age_seconds > 0.7 > healthy.signal_age_seconds
    assert (status.phase, len(status.instance_id), stalled.HasField("load")) == (
        "serving",
        16,
        True,
    )


def test_the_status_and_probe_commands(start):
    server = start("--stall-timeout", 1)
    address = server.health_address
    assert run_cli("probe", address, "--service", "readiness").returncode == 0
    assert json.loads(run_cli("status", address, "--json").stdout)["ranks"][0]["dp_rank"] == 0
    with subprocess.Popen(
        [*CLI, "status", address, "--watch", "--json"], stdout=subprocess.PIPE
    ) as watching:
        ages = [json.loads(watching.stdout.readline())["phase_age_seconds"] for _ in range(2)]
        watching.terminate()
    assert ages[0] < ages[1]
    with server.frozen("scheduler"):
        wait_until(lambda: server.states() == ["stalled"])
        assert [
            run_cli("probe", address, "--service", name).returncode
            for name in ("readiness", "liveness", "x")
        ] == [1, 0, 1]
        table = run_cli("status", address).stdout
    assert all(word in table for word in ("NOT_SERVING", "stalled", "silent", "2/2"))


@pytest.mark.parametrize("command", [["probe"], ["status"], ["generate", "text", "--address"]])
def test_no_server_is_one_line(command):
    result = run_cli(*command, f"127.0.0.1:{free_ports(1)}")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "Connection refused" in result.stderr


def test_probe_imports_little():
    code = (
        "import sys, smg_grpc_servicer.cli.main, smg_grpc_servicer.cli.probe; print(*sys.modules)"
    )
    imported = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stdout.split()
    assert "grpc" in imported
    assert not {"rich", "msgspec", "prometheus_client", "uvloop", "tokenizers", "zmq"} & set(
        imported
    )
