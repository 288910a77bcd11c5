"""A server in a process of its own, as a user would start and call it."""

import asyncio
import contextlib
import http.client
import itertools
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from smg_grpc_servicer.ipc.manager_client import call_once
from smg_grpc_servicer.proto import status_pb2, status_pb2_grpc
from tests.support.calls import completes, generate_request
from tests.support.fair_time import fair_time, stretched
from tests.support.waiting import POLL_OF_A_START, wait_until

ROOT = Path(__file__).resolve().parents[2]
CLI = [str(Path(sys.executable).with_name("smg-servicer"))]
MOST_PORTS = 16
# Its own connection for each channel, and no long pause after a refused one.
CHANNEL_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.max_receive_message_length", -1),
]


def _own_ports():
    """Below the range that clients take theirs from, and apart from other test processes'.

    A server binds its ports only a while after they were found free, so each is offered in turn.
    """
    share = 9000 // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    lowest = 20000 + share * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    blocks = range(lowest, lowest + share - MOST_PORTS, MOST_PORTS)
    return itertools.islice(itertools.cycle(blocks), secrets.randbelow(len(blocks)), None)


_OWN_PORTS = _own_ports()


def free_ports(count=3):
    """The first of several free ports in a row."""
    assert count <= MOST_PORTS
    while True:
        first = next(_OWN_PORTS)
        with contextlib.suppress(OSError), contextlib.ExitStack() as trials:
            for port in range(first, first + count):
                trials.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def check_health(address, service):
    """As a kubelet does it: a new connection, and 1 s of `fair_time`. None without an answer."""
    with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        began, call = fair_time(), health_pb2_grpc.HealthStub(channel).Check.future(request)
        while (left := began + 1 - fair_time()) > 0:
            try:
                return call.result(left).status == health_pb2.HealthCheckResponse.SERVING
            except grpc.FutureTimeoutError:
                continue
            except grpc.RpcError:
                break
    return None


def run_cli(*arguments, **options):
    command = [*CLI, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=180, **options)


class Server:
    """`command` comes before the flags. With `port`, the flags name the ports themselves."""

    def __init__(self, directory, *flags, command=(*CLI, "serve"), env=None, port=None, cwd=ROOT):
        self.port = port or free_ports()
        self.address = f"127.0.0.1:{self.port}"
        self.health_address = f"127.0.0.1:{self.port + 2}"
        self.metrics_url = f"http://127.0.0.1:{self.port + 1}"
        self.log_path = Path(directory, f"server-{secrets.token_hex(4)}.log")
        self.command = [*command, *map(str, flags), *([] if port else ["--port", str(self.port)])]
        self.started_at = time.monotonic()
        with self.log_path.open("w") as log:
            environment = {**os.environ, **(env or {})}
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, env=environment, cwd=cwd
            )
        self._channels = []
        self.channel = self.connect()
        self.stub = SglangSchedulerStub(self.channel)
        self.health_channel = self.connect(self.health_address)
        self.status_stub = status_pb2_grpc.StatusStub(self.health_channel)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        for channel in self._channels:
            channel.close()
        if self.process.poll() is None:
            family = self.family()
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()
            # The second signal skips the drain; the server still removes its files.
            for number in (signal.SIGTERM, signal.SIGINT):
                with contextlib.suppress(psutil.NoSuchProcess):
                    self.supervisor(family).send_signal(number)
            try:
                self.process.wait(20)
            finally:
                self.process.kill()
        # A fixture is not told that its test failed, but pytest then shows what was printed.
        if error is not None or "PYTEST_CURRENT_TEST" in os.environ:
            print(self.log[-6000:])

    def connect(self, address=None, credentials=None, options=()):
        address, options = address or self.address, [*CHANNEL_OPTIONS, *options]
        if credentials is None:
            self._channels.append(grpc.insecure_channel(address, options))
        else:
            self._channels.append(grpc.secure_channel(address, credentials, options))
        return self._channels[-1]

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_ready(self, timeout=300):
        def ready():
            assert self.process.poll() is None, f"the server exited:\n{self.log[-6000:]}"
            return self.check("readiness")

        wait_until(ready, timeout, "readiness", POLL_OF_A_START)
        # A worker hears of it a moment after the supervisor.
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            wait_until(lambda: self.check("readiness", self.address) is not False)
        return self

    def wait_exit(self, timeout=20):
        """A test's earlier scrapes can make it wait for one more, as for Prometheus."""

        def has_exited():
            if "for a last scrape" in self.log:
                with contextlib.suppress(OSError, http.client.HTTPException):
                    self.scrape()
            return self.process.poll() is not None

        wait_until(has_exited, timeout, "the server's exit")
        return self.process.returncode

    def check(self, service, address=None):
        return check_health(address or self.health_address, service)

    def status(self):
        return self.status_stub.GetStatus(
            status_pb2.GetStatusRequest(), timeout=20, wait_for_ready=True
        )

    def history(self, kind=None):
        events = self.status_stub.GetHistory(status_pb2.GetHistoryRequest(), timeout=20).events
        return [event for event in events if kind in (None, event.kind)]

    def command_line(self, *words):
        """An admin command, as on the server's own machine."""
        return run_cli(*words, self.health_address)

    def admin(self, operation):
        """What such a command sends, without the time that it takes to start."""
        return asyncio.run(call_once(self.status().admin_socket, operation)).message

    def post(self, route, key=None, **body):
        """The status, and the JSON or the text of the reply."""
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        request = urllib.request.Request(
            self.metrics_url + route, json.dumps(body).encode(), headers
        )
        try:
            response = urllib.request.urlopen(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            body = response.read().decode()
        is_json = response.headers["Content-Type"] == "application/json"
        return response.status, json.loads(body or "null") if is_json else body

    def states(self):
        return [rank.state for rank in self.status().ranks]

    def reason(self, service):
        return next(each.reason for each in self.status().verdicts if each.service == service)

    def pids(self, role):
        found = sorted(self.status().processes, key=lambda process: process.name)
        return [process.pid for process in found if process.role == role]

    def kill(self, role="scheduler", position=0):
        """Returns once the server has begun to restart its engine, or has given up."""
        before = self.status().recovery.restarts
        os.kill(self.pids(role)[position], signal.SIGKILL)
        self.wait_restarts(before + 1)

    def kill_whole(self):
        """As when its container is killed. What that would remove with it is removed too."""
        family, instance_id = self.family(), self.status().instance_id
        shm = self.status_stub.GetShmNamespace(status_pb2.GetShmNamespaceRequest())
        self.killed_at = time.monotonic()
        # Stopped first, so that none outlives another long enough to tell of it.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            self.signal_whole(number, family)
        self.process.wait()
        wait_until(lambda: not any(map(is_running, family)))
        for path in (*files_of(instance_id), Path("/dev/shm", shm.args_segment)):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def signal_whole(self, number, family=None):
        for process in family or self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    @contextlib.contextmanager
    def frozen_whole(self):
        self.signal_whole(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal_whole(signal.SIGCONT)

    def wait_restarts(self, count, timeout=30):
        wait_until(lambda: self.status().recovery.restarts >= count, timeout, "a restart")

    def wait_weights_id(self):
        return wait_until(lambda: self.status().weights_id, 60, "a weights id")

    def wait_standby(self):
        def is_ready():
            return self.status().recovery.standby == "ready"

        wait_until(is_ready, 120, "a standby", POLL_OF_A_START)
        return self

    def family(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def inner_listeners(self):
        """The addresses that its processes listen on, but for its three ports."""
        return {
            each.laddr
            for process in self.family()
            for each in process.net_connections()
            if each.status == "LISTEN" and each.laddr.port not in range(self.port, self.port + 3)
        }

    def supervisor(self, family=None):
        """It is not the process that we started when `unshare` comes before it."""
        family = family or self.family()
        return family[1] if "--fork" in self.command else family[0]

    @contextlib.contextmanager
    def frozen(self, role, position=0):
        process = psutil.Process(self.pids(role)[position])
        process.suspend()
        try:
            yield
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    def scrape(self):
        with urllib.request.urlopen(
            f"{self.metrics_url}/metrics", timeout=stretched(5)
        ) as response:
            return response.read().decode()

    def metric(self, name, **labels):
        """The sum of the matching series, of which there must be one."""
        name = name if ":" in name else f"smg_servicer_{name}"
        values = [
            sample.value
            for family in text_string_to_metric_families(self.scrape())
            for sample in family.samples
            if sample.name == name
            and all(sample.labels.get(k) == str(v) for k, v in labels.items())
        ]
        assert values, f"no series {name} with {labels}"
        return sum(values)

    def stream(self, *args, timeout=120, **fields):
        return self.stub.Generate(generate_request(*args, **fields), timeout=timeout)

    def generate(self, *args, **fields):
        return completes(self.stream(*args, **fields))[0]


def files_of(instance_id):
    """What an instance has in /dev/shm and the temp directory, but for its arguments segment."""
    return [path for root in ("/dev/shm", "/tmp") for path in Path(root).glob(f"*{instance_id}*")]


@contextlib.contextmanager
def nothing_left_of(server):
    """Check, after the block has ended the server, that its processes and files are gone."""
    family, instance_id = server.family(), server.status().instance_id
    shm = server.status_stub.GetShmNamespace(status_pb2.GetShmNamespaceRequest())
    assert files_of(instance_id)
    yield
    assert server.process.poll() is not None
    assert [process for process in family if is_running(process)] == []
    assert files_of(instance_id) == []
    assert not Path("/dev/shm", shm.args_segment).exists()
