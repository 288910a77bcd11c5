"""The real router, started as its pod template says, and with only its own account's rights."""

import contextlib
import json
import os
import subprocess
import urllib.error
import urllib.request

from tests.chart.helm import container_of
from tests.chart.kubelet import port_named, resolve, with_path
from tests.support.server import free_ports
from tests.support.waiting import wait_until

KEY = "router-key"


def loopback_router(**values):
    first = free_ports()
    ports = {"http": first, "metrics": first + 1, "health": first + 2}
    return {"enabled": True, "ports": ports, **values}


class RouterPod:
    def __init__(self, directory, cluster, template):
        self.template, self.log_path = template, directory / "router.log"
        command, environment = resolve(template, lambda name, key: KEY)
        kubeconfig = cluster.kubeconfig_of(template["spec"]["serviceAccountName"])
        environment |= {"HOME": str(directory), "KUBECONFIG": str(kubeconfig)}
        with self.log_path.open("w") as log:
            environment = {**os.environ, **with_path(environment)}
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        print(self.log_path.read_text()[-3000:])

    def wait_for(self, probe):
        def passes():
            assert self.process.poll() is None, "the router exited"
            return self.probe(probe)

        wait_until(passes, 60, f"the router's {probe} probe")

    def open(self, path, body=None, port="http", key=KEY):
        url = f"http://127.0.0.1:{port_named(self.template, port)}{path}"
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        data = None if body is None else json.dumps(body).encode()
        return urllib.request.urlopen(urllib.request.Request(url, data, headers), timeout=60)

    def ask(self, path, body=None):
        with self.open(path, body) as response:
            return json.load(response)

    def status_of(self, path, body=None, **options):
        """None if nothing answers."""
        with contextlib.suppress(OSError):
            try:
                with self.open(path, body, **options) as response:
                    return response.status
            except urllib.error.HTTPError as error:
                return error.code
        return None

    def probe(self, kind):
        probe = container_of(self.template)[f"{kind}Probe"]["httpGet"]
        return self.status_of(probe["path"], port=probe["port"], key="") == 200

    def workers(self):
        return self.ask("/workers")["workers"]
