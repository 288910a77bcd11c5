"""A relay in a process of its own, as a user would start it."""

import contextlib
import json
import os
import secrets
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import psutil
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from tests.support.calls import generate_request
from tests.support.router import Router
from tests.support.server import CHANNEL_OPTIONS, CLI, MOST_PORTS, ROOT, Server, free_ports
from tests.support.waiting import wait_until


class Relay:
    """`replicas` are servers, or the text of --replicas. The metrics port is just below `port`."""

    scrape, log = Server.scrape, Server.log

    def __init__(self, directory, replicas, *flags, port=None, file=None, env=None, command=CLI):
        self.port = port or free_ports(MOST_PORTS) + 1
        self.metrics_url = f"http://127.0.0.1:{self.port - 1}"
        self.file = file or Path(directory, f"workers-{secrets.token_hex(4)}.json")
        self.log_path = Path(directory, f"relay-{secrets.token_hex(4)}.log")
        if not isinstance(replicas, str):
            replicas = ",".join(server.address for server in replicas)
        command = [*command, "relay", "--replicas", replicas, "--port", self.port, *flags]
        command += ["--discovery-file", self.file, "--metrics-port", self.port - 1]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdout=log,
                stderr=log,
                env=os.environ | (env or {}),
                cwd=ROOT,
            )
        self._channels = {}

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        for channel in self._channels.values():
            channel.close()
        if self.process.poll() is None:
            for process in self.family():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()
        if error is not None or "PYTEST_CURRENT_TEST" in os.environ:
            print(self.log[-4000:])
        assert "Traceback" not in self.log

    def family(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children()]

    def probe(self, name):
        assert self.process.poll() is None, self.log
        try:
            with urllib.request.urlopen(f"{self.metrics_url}/{name}", timeout=5) as response:
                return response.status
        except urllib.error.HTTPError as error:
            return error.code
        except OSError:
            return None

    def wait_ready(self, replicas=0):
        """Until so many replicas are ready too."""
        wait_until(lambda: self.probe("readiness") == 200, 30, "the relay's readiness")
        if replicas:
            wait_until(lambda: self.metric("replica_state", state="ready") == replicas, 30)
        return self

    def metric(self, name, **labels):
        return Server.metric(self, f"relay_{name}", **labels)

    def wait_count(self, count, name, **labels):
        """A carrier reports a moment after the event."""
        wait_until(lambda: self.metric(name, **labels) >= count, what=f"{count} of {name} {labels}")
        assert self.metric(name, **labels) == count

    def listed_ports(self):
        workers = json.loads(self.file.read_text())["workers"]
        return [int(worker["url"].removeprefix("grpc://127.0.0.1:")) for worker in workers]

    def channel(self, position=0):
        if position not in self._channels:
            address = f"127.0.0.1:{self.port + position}"
            self._channels[position] = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        return self._channels[position]

    def stub(self, position=0):
        return SglangSchedulerStub(self.channel(position))

    def stream(self, *args, position=0, timeout=120, metadata=None, **fields):
        request = generate_request(*args, **fields)
        return self.stub(position).Generate(request, timeout=timeout, metadata=metadata)

    def router(self, directory, *flags):
        """With the flags that the chart gives it, but for a quicker health check."""
        discovery = ("--discovery-provider", "file", "--discovery-file", self.file)
        discovery += ("--discovery-check-interval-secs", 1, "--cb-timeout-duration-secs", 10)
        return Router(directory, None, *discovery, *flags)
