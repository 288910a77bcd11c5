"""The model cache: its claim, its folder, and the download that goes ahead of a rollout."""

import concurrent.futures
import hashlib
import http.server
import json
import os
import ssl
import threading
import time

import pytest

from tests.chart.certificates import tls_secret
from tests.chart.helm import CHART, container_of, helm, one, pod_templates, render
from tests.chart.kubelet import loopback_values, with_volumes
from tests.chart.tools import attempt
from tests.scripted.server import ScriptedServer
from tests.support.namespaces import needs_unshare
from tests.support.waiting import wait_until

OWN_CLAIM = {"cache": {"claim": {"size": "1Gi"}}}
COMMIT = "c" * 40
FILES = ("config.json", "model.safetensors", "pytorch_model.bin", "onnx/model.onnx")


def upgrade(cluster, release, *flags, **values):
    arguments = ("upgrade", "--install", release, CHART, *flags)
    return helm(*arguments, values={"model": "org/name", **values}, kubeconfig=cluster.kubeconfig)


def make_claim(cluster, name, mode):
    spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}}
    cluster.kubectl("create", "-f", "-", objects=[claim | {"spec": spec}])
    return {"cache": {"existingClaim": name}}


@pytest.mark.parametrize(
    ("values", "is_refused"),
    [
        ({}, False),
        ({"replicas": 2}, True),
        ({"nodes": 2}, True),
        ({"autoscaling": {"enabled": True}}, True),
        ({"rollout": {"maxSurge": 1, "maxUnavailable": 0}}, True),
        ({"replicas": 2, "nodeSelector": {"kubernetes.io/hostname": "a"}}, False),
    ],
)
def test_a_claim_for_one_node_is_refused_where_several_would_need_it(values, is_refused):
    result = helm("template", "x", CHART, values={"model": "m", **OWN_CLAIM, **values})
    assert ("is ReadWriteOnce" in result.stderr, bool(result.returncode)) == (is_refused,) * 2


def test_an_existing_claim_is_judged_by_its_own_modes(cluster):
    for mode, is_refused in (("ReadWriteOnce", True), ("ReadWriteMany", False)):
        claim = make_claim(cluster, mode.lower(), mode)
        result = upgrade(cluster, "claimed", "--dry-run=server", replicas=2, **claim)
        assert (f"is {mode}," in result.stderr, bool(result.returncode)) == (is_refused,) * 2


@needs_unshare
def test_a_cache_that_cannot_be_written_fails_the_start_at_once(tmp_path):
    command, environment = with_volumes(tmp_path, *pod_templates(render(**loopback_values())))
    mount = f'mount -t tmpfs -o ro,mode=755 cache {tmp_path}/cache && exec "$@"'
    result = attempt("unshare", "--mount", "sh", "-c", mount, "sh", *command, env=environment)
    [line] = result.stderr.splitlines()
    assert line.startswith(f"error: cannot write to the cache {tmp_path}/cache: Read-only file")
    assert (result.returncode, "with mode 755" in line) == (1, True)


def test_a_start_removes_broken_off_downloads_and_not_another_replicas_own(tmp_path):
    blobs = tmp_path / "hub" / "models--org--name" / "blobs"
    blobs.mkdir(parents=True)
    for name, age in (("old.1a2b.incomplete", 1000), ("whole", 1000), ("new.3c4d.incomplete", 5)):
        (blobs / name).write_text("weights")
        os.utime(blobs / name, (time.time() - age,) * 2)
    env = {"HF_HUB_CACHE": str(tmp_path / "hub")}
    with ScriptedServer(tmp_path, "--cache-dir", tmp_path, env=env) as server:
        wait_until(lambda: "broken-off downloads" in server.log, 30)
    assert {path.name for path in blobs.iterdir()} == {"whole", "new.3c4d.incomplete"}


def test_no_pod_is_replaced_until_the_download_has_succeeded(cluster):
    def served():
        return container_of(cluster.get("deployment", "smg-ahead")["spec"]["template"])["args"][0]

    def has_a_job():
        return cluster.attempt("get", "job", "smg-ahead-download").returncode == 0

    values = {**OWN_CLAIM, "download": {"enabled": True}}
    assert upgrade(cluster, "ahead", **values).returncode == 0
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        upgrading = pool.submit(upgrade, cluster, "ahead", "--timeout=60s", model="org/b", **values)
        wait_until(has_a_job, 30)
        assert served() == "--model-path=org/name"
        now = time.strftime("%FT%TZ", time.gmtime())
        conditions = [
            {"type": each, "status": "True"} for each in ("SuccessCriteriaMet", "Complete")
        ]
        status = {"startTime": now, "completionTime": now, "succeeded": 1, "conditions": conditions}
        patch = ("--subresource=status", "--type=merge", "-p", json.dumps({"status": status}))
        cluster.kubectl("patch", "job", "smg-ahead-download", *patch)
        assert upgrading.result().returncode == 0, upgrading.result().stderr
    assert served() == "--model-path=org/b"


class Hub(http.server.BaseHTTPRequestHandler):
    """Every repository has the same files, and each holds its own name."""

    def do_GET(self):
        if self.headers["Authorization"] != "Bearer sesame":
            return self.send_error(401)
        self.server.paths.append(self.path)
        files = [
            {"type": "file", "path": name, "size": len(name), "oid": _oid(name)} for name in FILES
        ]
        body = self.path.partition("/resolve/")[2].partition("/")[2]
        if "/tree/" in self.path:
            body = json.dumps(files)
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "org/name", "sha": COMMIT, "siblings": siblings})
        self.send_response(200)
        for header in (
            ("Content-Length", len(body)),
            ("X-Repo-Commit", COMMIT),
            ("ETag", _oid(body)),
        ):
            self.send_header(*header)
        self.end_headers()
        return self.command == "GET" and self.wfile.write(body.encode())

    do_HEAD = do_GET


def _oid(content):
    return hashlib.sha1(content.encode()).hexdigest()


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, server.tls = [], tls_secret()
        (tmp_path / "hub.pem").write_text(server.tls["tls.crt"] + server.tls["tls.key"])
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tmp_path / "hub.pem")
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_job_fetches_a_pinned_model_and_adapters_from_a_private_hub(hub, tmp_path):
    def download(token):
        secrets = {"hub": {"token": token}, "ca": {"bundle": hub.tls["ca.crt"]}}
        command, environment = with_volumes(tmp_path, job, secrets)
        return attempt(*command, env=environment)

    objects = render(
        revision="v7",
        adapters=[{"name": "a", "path": "org/adapter"}, {"name": "b", "path": "/adapters/b"}],
        hub={
            "endpoint": f"https://127.0.0.1:{hub.server_port}/",
            "caCert": {"name": "ca", "key": "bundle"},
        },
        secrets={"hubToken": {"name": "hub"}},
        cache={"existingClaim": "models"},
        download={"enabled": True},
    )
    job, [server] = one(objects, "Job")["spec"]["template"], pod_templates(objects)
    # The servers reach the same hub, and find the files in the same place.
    for field in ("env", "volumeMounts"):
        only_here = [v for v in container_of(job)[field] if v not in container_of(server)[field]]
        assert [each["name"] for each in only_here] in ([], ["NVIDIA_VISIBLE_DEVICES"])

    refused = download("wrong")
    assert (refused.returncode, refused.stderr[:37]) == (1, 'error: cannot download "org/name@v7":')
    fetched = download("sesame")
    assert fetched.returncode == 0, fetched.stderr
    model, adapter = fetched.stdout.split()
    assert model.startswith(f"{tmp_path}/cache/")
    assert "models--org--adapter" in adapter
    assert sorted(os.listdir(model)) == ["config.json", "model.safetensors"]
    assert "/api/models/org/name/revision/v7" in {path.partition("?")[0] for path in hub.paths}
