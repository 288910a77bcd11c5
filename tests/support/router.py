"""The real SMG router."""

import contextlib
import json
import subprocess
import sys
import urllib.error
import urllib.request

from tests.support.server import free_ports
from tests.support.waiting import wait_until


class Router:
    def __init__(self, directory, worker_url, *flags):
        port = free_ports(2)
        self.url = f"http://127.0.0.1:{port}"
        self.metrics_url = f"http://127.0.0.1:{port + 1}/metrics"
        self.log_path = directory / "router.log"
        command = [
            *(sys.executable, "-m", "smg.launch_router", "--host", "127.0.0.1", "--port", port),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", port + 1),
            *(("--worker-urls", worker_url) if worker_url else ()),
            *("--worker-startup-check-interval", 1),
            *("--health-check-interval-secs", 1, "--health-success-threshold", 1, *flags),
        ]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        print(self.log_path.read_text()[-3000:])

    def is_ready(self):
        with (
            contextlib.suppress(OSError),
            urllib.request.urlopen(f"{self.url}/readiness", timeout=5),
        ):
            return True
        return False

    def is_listening(self):
        with contextlib.suppress(OSError):
            return bool(self.get("/workers"))
        return False

    def wait_ready(self):
        wait_until(self.is_ready, 60)
        return self

    def open(self, path, body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        return urllib.request.urlopen(request, timeout=300)

    def get(self, path):
        with urllib.request.urlopen(self.url + path, timeout=5) as response:
            return json.load(response)

    def metric(self, name, *labels):
        """The sum of the series whose line has every one of `labels` in it."""
        with urllib.request.urlopen(self.metrics_url, timeout=5) as response:
            lines = response.read().decode().splitlines()
        named = (line for line in lines if line.startswith((f"{name}{{", f"{name} ")))
        return sum(float(line.split()[-1]) for line in named if all(x in line for x in labels))

    def post(self, path, **body):
        with self.open(path, body) as response:
            return json.load(response)

    def status_of(self, path, **body):
        try:
            with self.open(path, body) as response:
                return response.status
        except urllib.error.HTTPError as error:
            return error.code

    def events(self, path, **body):
        with self.open(path, {**body, "stream": True}) as response:
            return [json.loads(line[5:]) for line in response if line.startswith(b"data: {")]
