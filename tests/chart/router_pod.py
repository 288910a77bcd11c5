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

# A key of a Secret holds its own name here.
KEY, ADMIN_KEY = "router-api-key", "router-admin-api-key"


def loopback_router(**values):
    first = free_ports()
    ports = {"http": first, "metrics": first + 1, "health": first + 2}
    return {
        "enabled": True,
        "replicas": 1,
        "ports": ports,
        "adminApiKey": {"name": "keys"},
        **values,
    }


class RouterPod:
    """`address` stands for the pod's, and `image_env` for the variables of its image."""

    def __init__(self, directory, cluster, template, address="127.0.0.1", image_env=None):
        self.template, self.address = template, address
        self.log_path = directory / f"router-{address}.log"
        command, environment = resolve(template, lambda name, key: key)
        command = [word.replace("=/relay/", f"={directory}/") for word in command]
        command += [f"--host={address}", f"--prometheus-host={address}"]
        kubeconfig = cluster.kubeconfig_of(template["spec"]["serviceAccountName"])
        environment |= {"HOME": str(directory), "KUBECONFIG": str(kubeconfig)}
        with self.log_path.open("w") as log:
            environment = {**os.environ, **(image_env or {}), **with_path(environment)}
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

    def open(self, path, body=None, port="http", key=KEY, method=None):
        url = f"http://{self.address}:{port_named(self.template, port)}{path}"
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, data, headers, method=method)
        return urllib.request.urlopen(request, timeout=60)

    def ask(self, path, body=None, **options):
        with self.open(path, body, **options) as response:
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
        return self.ask("/workers", key=ADMIN_KEY)["workers"]
