"""`helm upgrade` under the real controllers. The tests act as the kubelet."""

import contextlib
import re
import subprocess

import pytest

from tests.chart.helm import CHART, MODEL_LABEL, ROUTER, SERVERS, example, helm
from tests.chart.kubelet import ScriptedContainer, loopback_values
from tests.chart.router_pod import RouterPod, loopback_router
from tests.scripted.scheduler import expected_tokens
from tests.support.models import copy_tokenizer, distilgpt2, hub_model, tokenizer_of
from tests.support.server import ROOT
from tests.support.waiting import holds_for, wait_until

# The last commit of chart 1.
RELEASED = "2d6daab"
# Token 0 of one model, and 999 of the other.
COMPLETION = {"model": "scripted", "prompt": "!", "max_tokens": 4}


@pytest.fixture(scope="module", autouse=True)
def controllers(cluster):
    with cluster.rollouts():
        yield


@pytest.fixture(scope="module")
def released_chart(tmp_path_factory):
    command = ["git", "archive", f"{RELEASED}:{CHART.relative_to(ROOT)}"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASED}")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


def name_of(pod):
    return pod["metadata"]["name"]


def wait_for_pods(cluster, release, part, count, besides=()):
    def found():
        known = set(map(name_of, besides))
        pods = [pod for pod in cluster.pods(release, part) if name_of(pod) not in known]
        return len(pods) == count and pods

    return wait_until(found, 30, f"{count} pods of {part}")


def answer_of(router):
    return router.ask("/v1/completions", COMPLETION)["choices"][0]["text"].strip()


def right_answer(model):
    tokenizer = tokenizer_of(model)
    prompt = tokenizer.encode(COMPLETION["prompt"], add_special_tokens=False).ids
    return tokenizer.decode(expected_tokens(prompt, COMPLETION["max_tokens"])).strip()


def test_no_router_reaches_another_model_during_or_after_a_change_of_model(cluster, tmp_path):
    def start(model, address, besides=()):
        [server_pod], [router_pod] = (
            wait_for_pods(cluster, "swap", part, 1, besides) for part in (SERVERS, ROUTER)
        )
        server = stack.enter_context(ScriptedContainer(tmp_path, server_pod, f"--host={address}"))
        copy_tokenizer(model, server.model)
        router = stack.enter_context(RouterPod(tmp_path, cluster, router_pod, address))
        router.wait_for("startup")
        wait_until(lambda: server.check("readiness", f"{address}:{server.port + 2}"), 60)
        return server_pod, router_pod, router

    def hosts(router):
        return [re.search(r"//(.+):", worker["url"])[1] for worker in router.workers()]

    first, second = distilgpt2(), hub_model("sentence-transformers/all-MiniLM-L6-v2")
    values = {**loopback_values(), "servedModelName": "scripted", "router": loopback_router()}
    # So that both models are ready at once.
    values |= {"rollout": {"maxSurge": 1, "maxUnavailable": 0}, "minReadySeconds": 3600}
    with contextlib.ExitStack() as stack:
        cluster.install("swap", model="org/first", **values)
        old_server, old_pod, old = start(first, "127.0.0.1")
        cluster.report(name_of(old_server), "127.0.0.1", ready=True, since_hours=2)
        old.wait_for("readiness")
        cluster.report(name_of(old_pod), "127.0.0.1", ready=True)
        assert answer_of(old) == right_answer(first)

        cluster.install("swap", "upgrade", model="org/second", **values)
        new_server, new_pod, new = start(second, "127.0.0.2", [old_server, old_pod])
        assert (hosts(new), new.probe("readiness")) == ([], False)
        cluster.report(name_of(new_server), "127.0.0.2", ready=True)
        new.wait_for("readiness")
        for _ in range(4):
            assert (hosts(old), answer_of(old)) == (["127.0.0.1"], right_answer(first))
            assert (hosts(new), answer_of(new)) == (["127.0.0.2"], right_answer(second))

        # The old router may outlive its last server, and must then refuse.
        cluster.report(name_of(new_server), "127.0.0.2", ready=True, since_hours=2)
        wait_until(lambda: hosts(old) == [], 30, "the old server to go")
        holds_for(lambda: old.status_of("/v1/completions", COMPLETION) == 404, 0.5)
        cluster.report(name_of(new_pod), "127.0.0.2", ready=True)
        assert name_of(*wait_for_pods(cluster, "swap", ROUTER, 1)) == name_of(new_pod)
        assert answer_of(new) == right_answer(second)


def test_the_released_chart_upgrades_and_its_router_never_meets_a_new_model(
    cluster, released_chart
):
    def change_model():
        changed = {**values, "model": "org/second"}
        return helm("upgrade", "old", CHART, values=changed, kubeconfig=cluster.kubeconfig)

    values = {"servedModelName": "chat", "replicas": 2, "router": {"enabled": True, "replicas": 1}}
    cluster.install("old", chart=released_chart, **values)
    old_routers = wait_for_pods(cluster, "old", ROUTER, 1)
    old_servers = wait_for_pods(cluster, "old", SERVERS, 2)
    for pod in (*old_routers, *old_servers):
        cluster.report(name_of(pod), "127.0.0.9", ready=True)
    assert "would use the running model's tokenizer" in change_model().stderr

    notes = cluster.install("old", "upgrade", **values)
    [router] = wait_for_pods(cluster, "old", ROUTER, 1, old_routers)
    wait_for_pods(cluster, "old", SERVERS, 1, old_servers)
    # One of the pods that it names has been replaced by now.
    cluster.attempt(*re.search(r"kubectl (.* label pods .*)", notes)[1].split())
    assert [pod["metadata"]["labels"][MODEL_LABEL] for pod in cluster.pods("old", SERVERS)] == [
        router["metadata"]["labels"][MODEL_LABEL]
    ] * 2
    assert "would use the running model's tokenizer" in change_model().stderr

    cluster.report(name_of(router), "127.0.0.9", ready=True)
    wait_for_pods(cluster, "old", ROUTER, 1)
    assert change_model().returncode == 0


def test_a_released_pair_upgrades_and_its_router_guards_a_side_with_no_pods(
    cluster, released_chart
):
    releases = {
        "left": {**example("prefill"), "pairedWith": "right", "replicas": 0},
        "right": {**example("decode"), "pairedWith": "left", "nodes": 2},
    }
    for release, values in releases.items():
        cluster.install(release, chart=released_chart, servedModelName="chat", **values)
    wait_for_pods(cluster, "right", ROUTER, 1)
    changed = {**releases["left"], "servedModelName": "chat", "model": "org/second"}
    result = helm("upgrade", "left", CHART, values=changed, kubeconfig=cluster.kubeconfig)
    assert "the router smg-right-router-" in result.stderr
    for release, values in releases.items():
        cluster.install(release, "upgrade", servedModelName="chat", **values)


def keda_would_admit(scaled_object, autoscalers):
    """The rule of its webhook, `verifyHpas`."""
    spec, notes = scaled_object["spec"], scaled_object["metadata"].get("annotations", {})
    takes = notes.get("scaledobject.keda.sh/transfer-hpa-ownership") == "true"
    named = spec["advanced"]["horizontalPodAutoscalerConfig"].get("name")
    return all(
        hpa["metadata"].get("annotations", {}).get("validations.keda.sh/hpa-ownership") == "false"
        or (takes and named == name_of(hpa))
        for hpa in autoscalers
        if hpa["spec"]["scaleTargetRef"] == spec["scaleTargetRef"]
    )


@pytest.mark.parametrize("release", ["current", "released"])
def test_an_upgrade_from_hpa_to_keda_passes_kedas_check(cluster, released_chart, release):
    keda = example("autoscaling")["autoscaling"]
    chart = released_chart if release == "released" else CHART
    cluster.install(release, chart=chart, autoscaling=keda | {"kind": "hpa"})
    # Helm deletes it only after the new objects have been admitted.
    hpa = cluster.get("hpa", f"smg-{release}")
    cluster.install(release, "upgrade", autoscaling=keda)
    scaled_object = cluster.get("scaledobject", f"smg-{release}")
    assert hpa["spec"]["scaleTargetRef"] == scaled_object["spec"]["scaleTargetRef"]
    assert keda_would_admit(scaled_object, [hpa])
    assert cluster.attempt("get", "hpa", f"smg-{release}").returncode == 1
