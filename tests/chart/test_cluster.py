"""The chart against a real kube-apiserver, in a namespace at the restricted level."""

import contextlib
import json
import os
import re
import sys
import urllib.request

import pytest

from tests.chart.cluster import running_cluster
from tests.chart.helm import (
    CHART,
    EXAMPLES,
    as_pod,
    container_of,
    example,
    helm,
    pod_templates,
    render,
)
from tests.chart.tools import daemon
from tests.scripted.server import ScriptedServer
from tests.support.server import free_ports
from tests.support.waiting import wait_until

EVERY_KNOB = {
    "servedModelName": "name",
    "image": {"repository": "team/servicer", "tag": "7"},
    "imagePullSecrets": [{"name": "pull"}],
    "gpu": {"count": 4, "resource": "amd.com/gpu"},
    "tensorParallelSize": 2,
    "host": "::",
    "extraArgs": ["--dp-size", 2],
    "extraEnv": [{"name": "NCCL_DEBUG", "value": "INFO"}],
    "extraEnvFrom": [{"configMapRef": {"name": "nccl"}}],
    "extraVolumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    "extraVolumeMounts": [{"name": "models", "mountPath": "/models", "readOnly": True}],
    "rollout": {"maxSurge": "25%", "maxUnavailable": 0},
    "podDisruptionBudget": {"maxUnavailable": "50%"},
    "podLabels": {"team": "a"},
    "podAnnotations": {"note": "b"},
    "nodeSelector": {"pool": "gpu"},
    "affinity": {"podAntiAffinity": {}},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "priorityClassName": "system-cluster-critical",
    "runtimeClassName": "gpu",
    "schedulerName": "gang",
    "serviceAccountName": "default",
    "networkPolicy": {"enabled": True, "clients": [], "scrapers": []},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


def assert_accepted(cluster, objects):
    # As pods too: the apiserver does not look inside a LeaderWorkerSet.
    pods = [as_pod(template, f"pod-{n}") for n, template in enumerate(pod_templates(objects))]
    result = cluster.dry_run([*objects, *pods])
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("created (server dry run)") == len(objects) + len(pods)


def test_the_default_is_accepted(cluster):
    assert_accepted(cluster, render())


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_accepted(cluster, name):
    assert_accepted(cluster, render(name, **example(name)))
    result = helm("lint", "--strict", CHART, values=example(name))
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("release", ["7b", "123", "qwen2.5", "r" * 53])
def test_an_awkward_release_name_is_accepted(cluster, release):
    assert_accepted(cluster, render(release, **example("production")))


def test_every_other_knob_is_accepted(cluster):
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "gpu"}
    cluster.kubectl("create", "-f", "-", objects=[{**runtime, "metadata": {"name": "gpu"}}])
    objects = render(**EVERY_KNOB)
    assert_accepted(cluster, objects)
    spec = pod_templates(objects)[0]["spec"]
    for field in ("imagePullSecrets", "nodeSelector", "affinity", "runtimeClassName"):
        assert spec[field] == EVERY_KNOB[field]
    assert [each["key"] for each in spec["tolerations"]] == ["spot", "amd.com/gpu"]


def test_the_dry_run_notices_a_named_probe_port_and_a_pod_that_is_not_restricted(cluster):
    objects = render()
    container_of(pod_templates(objects)[0])["livenessProbe"]["grpc"]["port"] = "health"
    for broken, complaint in ((objects, "grpc.port"), (render(hostNetwork=True), "PodSecurity")):
        result = cluster.dry_run(broken)
        assert result.returncode != 0
        assert complaint in result.stderr


def install(cluster, release, verb="install", **values):
    values = {"model": "org/name", **values}
    result = helm(verb, release, CHART, values=values, kubeconfig=cluster.kubeconfig)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_one_value_installs_and_the_notes_say_that_the_image_must_be_built(cluster):
    assert "not published" in install(cluster, "plain")
    assert "not published" not in install(cluster, "plain", "upgrade", image=EVERY_KNOB["image"])
    deployment = json.loads(cluster.kubectl("get", "deployment", "smg-plain", "--output=json"))
    assert container_of(deployment["spec"]["template"])["image"] == "team/servicer:7"


def test_the_router_follows_the_leader_with_the_flags_from_the_notes(cluster, tmp_path):
    def report(pod, address, ready):
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}
        patch = json.dumps({"status": {**status, "conditions": conditions}})
        cluster.kubectl("patch", "pod", pod, "--subresource=status", "--type=merge", "-p", patch)

    def workers():
        check_running()
        url = f"http://127.0.0.1:{port}/workers"
        with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5) as response:
            return [worker["url"] for worker in json.load(response)["workers"]]

    with (
        ScriptedServer(tmp_path) as server,
        # It would be registered if the selector matched its pod.
        ScriptedServer(tmp_path, "--host=127.0.0.2", f"--port={server.port}", port=server.port),
    ):
        values = {"nodes": 2, "ports": {"grpc": server.port, "rendezvous": 19000}}
        notes = install(cluster, "routed", **values)
        flags = re.search(r"--service-discovery .*\\\n.*", notes)[0].replace("\\", "").split()
        leader, follower = pod_templates(render("routed", **values))
        pods = [as_pod(leader, "leader"), as_pod(follower, "follower")]
        cluster.kubectl("create", "-f", "-", objects=pods)
        server.wait_ready()
        report("follower", "127.0.0.2", ready=True)
        report("leader", "127.0.0.1", ready=True)

        port = free_ports(2)
        router = [
            *(sys.executable, "-m", "smg.launch_router", "--host=127.0.0.1", f"--port={port}"),
            *("--prometheus-host=127.0.0.1", f"--prometheus-port={port + 1}", *flags),
        ]
        environment = {**os.environ, "KUBECONFIG": str(cluster.kubeconfig), "HF_HUB_OFFLINE": "1"}
        with daemon(tmp_path / "router.log", *router, env=environment) as check_running:
            assert wait_until(workers, 60) == [f"grpc://{server.address}"]
            report("leader", "127.0.0.1", ready=False)
            wait_until(lambda: workers() == [], 60, "the router to drop the pod")
