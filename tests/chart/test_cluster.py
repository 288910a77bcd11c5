"""The chart against a real kube-apiserver, in a namespace at the restricted level."""

from pathlib import Path

import pytest
import yaml

from tests.chart.helm import (
    CHART,
    EXAMPLES,
    ROUTER,
    as_pod,
    container_of,
    every,
    example,
    helm,
    pod_templates,
    render,
    router_template,
)

RELEASED = yaml.safe_load(Path(__file__).with_name("released_values.yaml").read_text())
HELPER = {
    "image": "helper",
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    "volumeMounts": [{"name": "cache", "mountPath": "/cache"}],
}
PLACEMENT = {
    "podLabels": {"team": "a"},
    "podAnnotations": {"note": "b"},
    "nodeSelector": {"pool": "cpu"},
    "affinity": {"podAntiAffinity": {}},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "priorityClassName": "system-cluster-critical",
}
EVERY_KNOB = {
    "servedModelName": "name",
    "revision": "v1",
    "adapters": [{"name": "a", "path": "org/a"}],
    "hub": {"endpoint": "https://hub.invalid", "caCert": {"name": "hub"}},
    "logFormat": "json",
    "tracing": {"enabled": True, "endpoint": "collector:4317"},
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
    "fullnameOverride": "n" * 40,
    "commonLabels": {"cost-center": "7"},
    "minReadySeconds": 100_000,
    "initContainers": [{"name": "fetch", **HELPER}],
    "sidecars": [{"name": "logs", **HELPER}],
    "resourceClaims": [{"name": "nic", "resourceClaimTemplateName": "nic"}],
    "cache": {"claim": {"size": "1Ti", "storageClassName": "fast", "accessMode": "ReadWriteMany"}},
    "autoscaling": {"enabled": True},
    "router": {
        **PLACEMENT,
        "enabled": True,
        "service": {"type": "LoadBalancer", "port": 443, "annotations": {"internal": "true"}},
        "extraEnv": [{"name": "RUST_LOG", "value": "warn"}],
        "extraVolumes": [{"name": "template", "configMap": {"name": "template"}}],
        "extraVolumeMounts": [{"name": "template", "mountPath": "/template"}],
    },
}


def assert_accepted(cluster, objects):
    # As pods too: the apiserver does not look inside a LeaderWorkerSet.
    templates = pod_templates(objects)
    # A Deployment only warns of its pods. The router's account is not made by a dry run.
    for router in every(objects, "Deployment", ROUTER):
        template = router["spec"]["template"]
        templates.append({**template, "spec": {**template["spec"], "serviceAccountName": ""}})
    templates += [job["spec"]["template"] for job in every(objects, "Job")]
    pods = [as_pod(template, f"pod-{n}") for n, template in enumerate(templates)]
    result = cluster.dry_run([*objects, *pods])
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("created (server dry run)") == len(objects) + len(pods)


def test_the_default_is_accepted(cluster):
    assert_accepted(cluster, render())


# test_rdma.py has the one that is not restricted.
@pytest.mark.parametrize("name", sorted(set(EXAMPLES) - {"rdma"}))
def test_an_example_is_accepted(cluster, name):
    assert_accepted(cluster, render(name, **example(name)))
    result = helm("lint", "--strict", CHART, values=example(name))
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("name", RELEASED)
def test_values_that_were_written_for_the_first_chart_are_accepted(cluster, name):
    assert_accepted(cluster, render(name, **RELEASED[name]))


@pytest.mark.parametrize("release", ["7b", "123", "qwen2.5", "r" * 53])
def test_an_awkward_release_name_is_accepted(cluster, release):
    assert_accepted(cluster, render(release, **example("production")))


@pytest.mark.parametrize("model", ["/models/模型/", "org/_" + "n-" * 90])
def test_an_awkward_model_gets_a_valid_label(cluster, model):
    assert_accepted(cluster, render(model=model, router={"enabled": True}))


def test_the_baseline_policy_with_a_sidecars_ports_is_accepted(cluster):
    ports = [{"containerPort": 9100}, {"containerPort": 8125, "protocol": "UDP"}]
    values = {"router": {"enabled": True}, "sidecars": [{"name": "a", "ports": ports, **HELPER}]}
    assert_accepted(
        cluster, render(**values, networkPolicy={"directClients": [{"podSelector": {}}]})
    )


def test_every_other_knob_is_accepted(cluster):
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "gpu"}
    cluster.kubectl("create", "-f", "-", objects=[{**runtime, "metadata": {"name": "gpu"}}])
    objects = render(**EVERY_KNOB)
    assert_accepted(cluster, objects)
    spec = pod_templates(objects)[0]["spec"]
    for field in ("imagePullSecrets", "nodeSelector", "affinity", "runtimeClassName"):
        assert spec[field] == EVERY_KNOB[field]
    router = router_template(objects)["spec"]
    for field in ("nodeSelector", "affinity", "tolerations", "priorityClassName"):
        assert router[field] == PLACEMENT[field]
    assert router["imagePullSecrets"] == EVERY_KNOB["imagePullSecrets"]
    assert [each["key"] for each in spec["tolerations"]] == ["spot", "amd.com/gpu"]


def test_a_cache_on_the_host_is_refused_only_for_its_security_level(cluster):
    result = cluster.dry_run(render(cache={"hostPath": "/mnt/models"}))
    assert result.stdout.count("created (server dry run)") == 4
    assert 'restricted volume type "hostPath"' in result.stderr


def test_the_dry_run_notices_a_named_probe_port_and_a_pod_that_is_not_restricted(cluster):
    objects = render()
    container_of(pod_templates(objects)[0])["livenessProbe"]["grpc"]["port"] = "health"
    for broken, complaint in ((objects, "grpc.port"), (render(hostNetwork=True), "PodSecurity")):
        result = cluster.dry_run(broken)
        assert result.returncode != 0
        assert complaint in result.stderr


def test_one_value_installs_and_the_notes_say_that_the_image_must_be_built(cluster):
    assert "not published" in cluster.install("plain")
    assert "not published" not in cluster.install("plain", "upgrade", image=EVERY_KNOB["image"])
    deployment = cluster.get("deployment", "smg-plain")
    assert container_of(deployment["spec"]["template"])["image"] == "team/servicer:7"


@pytest.mark.parametrize(
    ("values", "warning"),
    [
        ({}, "Policies add up"),
        ({"router": {"enabled": True}}, "only the router and networkPolicy.directClients"),
        ({"disaggregationMode": "decode", "pairedWith": "y"}, "Admit it to both sides"),
        ({"networkPolicy": {"baseline": False}}, "needs no key"),
        ({"nodes": 2, "hostNetwork": True}, "cannot close them\nunder hostNetwork"),
        ({"nodes": 2, "networkPolicy": {"protectGroup": False}}, "can run code"),
        ({"openAdmin": True}, "any pod in the cluster can pause"),
        ({"router": {"enabled": True, "replicas": 1}}, "the API is down"),
        ({"securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}, "IPC_LOCK does nothing"),
        ({"autoscaling": {"enabled": True}}, "Nothing scales"),
        ({"router": {"enabled": True}, "secrets": {"adminApiKey": {"name": "k"}}}, "/flush_cache"),
    ],
)
def test_the_notes_warn_of_a_risky_choice(cluster, values, warning):
    def notes(**values):
        arguments = ("install", "noted", CHART, "--dry-run=client")
        result = helm(*arguments, values={"model": "m", **values}, kubeconfig=cluster.kubeconfig)
        return result.stdout.partition("\nNOTES:\n")[2]

    assert warning in notes(**values)
    assert warning not in notes(**example("production"))
