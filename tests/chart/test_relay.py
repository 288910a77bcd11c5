"""The relay as the chart renders it: its Service, and its sidecar beside the real router."""

import os
import subprocess
import urllib.request

import pytest

from tests.chart.helm import (
    CHART,
    ROUTER,
    container_of,
    every,
    example,
    helm,
    one,
    pod_templates,
    relay_template,
    render,
    router_template,
    selects,
)
from tests.chart.kubelet import loopback_values, resolve, with_path
from tests.chart.prometheus import running_prometheus
from tests.chart.router_pod import RouterPod, loopback_router
from tests.chart.test_network_policy import STRANGER, reached
from tests.chart.test_router import COMPLETION, expected_text, text_of
from tests.scripted.server import ScriptedServer
from tests.support.faults import PLUGINS
from tests.support.models import copy_tokenizer, distilgpt2
from tests.support.server import MOST_PORTS, free_ports
from tests.support.waiting import holds_for, wait_until

RELAYED = {"router": {"enabled": True, "relay": {"enabled": True}}}


def replicas_service(objects):
    [service] = [
        each for each in every(objects, "Service") if "-replicas-" in each["metadata"]["name"]
    ]
    return service


def test_it_is_off_by_default_and_needs_native_sidecars():
    assert "initContainers" not in router_template(render(router={"enabled": True}))["spec"]
    assert container_of(relay_template(render(**example("relay"))))["restartPolicy"] == "Always"
    for version, is_refused in (("1.28.9", True), ("1.29.0-eks-1", False)):
        values = {"model": "org/name", **RELAYED}
        result = helm("template", "x", CHART, "--kube-version", version, values=values)
        assert ("native sidecars" in result.stderr, bool(result.returncode)) == (is_refused,) * 2


def test_its_service_has_one_models_leaders_ready_or_not():
    objects, other = render(nodes=2, **RELAYED), render(model="org/other", **RELAYED)
    service, (leader, follower) = replicas_service(objects), pod_templates(objects)
    spec, name = service["spec"], service["metadata"]["name"]
    assert (spec["clusterIP"], spec["publishNotReadyAddresses"]) == ("None", True)
    pods = (leader, follower, *pod_templates(other))
    assert [selects(spec["selector"], pod) for pod in pods] == [True, False, False]
    assert name != replicas_service(other)["metadata"]["name"]
    assert f"--replicas={name}.models.svc:30000" in container_of(relay_template(objects))["args"]


def test_a_short_drain_of_the_servers_does_not_shorten_the_routers():
    spec = router_template(render(**example("relay")))["spec"]
    assert spec["terminationGracePeriodSeconds"] > 600


def test_only_scrapers_reach_its_metrics():
    objects = render(networkPolicy={"enabled": True}, **RELAYED)
    for namespace, ports in (("monitoring", {29002}), ("models", set())):
        assert reached(objects, router_template(objects), STRANGER, namespace, [29002]) == ports


@pytest.fixture
def objects():
    values, first = loopback_values(), free_ports(MOST_PORTS)
    ports = dict(zip(("http", "metrics", "health"), range(first, first + 3), strict=True))
    relay = {"enabled": True, "ports": {"metrics": first + 3, "first": first + 4}}
    watched = {part: {"enabled": True} for part in ("podMonitor", "alerts", "dashboard")}
    values["router"] = loopback_router(ports=ports, relay=relay)
    values["monitoring"] = watched | {"intervalSeconds": 1}
    values["probes"] = {"readiness": {"periodSeconds": 1, "successThreshold": 7}}
    return render(**values)


def test_a_stream_outlives_a_replica_and_the_router_takes_back_one_that_was_long_away(
    cluster, objects, tmp_path
):
    cluster.kubectl("apply", "--filename", "-", objects=[one(objects, "ServiceAccount", ROUTER)])
    port, names = replicas_service(objects)["spec"]["ports"][0]["port"], tmp_path / "names"
    names.write_text("127.0.0.1 127.0.0.2")
    command, environment = resolve(relay_template(objects), None)
    command = [word.replace("=/relay/", f"={tmp_path}/") for word in command]
    environment |= {"PYTHONPATH": str(PLUGINS / "names"), "NAMES": str(names)}

    def replica(host):
        flags = ("--host", host, "--port", port, "--standby", "off")
        server = ScriptedServer(tmp_path, *flags, port=port, shift=0, script={"step_time": 0.02})
        copy_tokenizer(distilgpt2(), server.model)
        return server

    def healthy():
        return sum(worker["is_healthy"] for worker in router.workers())

    with (
        replica("127.0.0.1") as first,
        replica("127.0.0.2") as second,
        subprocess.Popen(command, env=os.environ | with_path(environment)) as relay,
        RouterPod(tmp_path, cluster, router_template(objects)) as router,
        running_prometheus(tmp_path, objects, of_the_relay=True) as prometheus,
    ):
        try:
            router.wait_for("readiness")
            wait_until(lambda: healthy() == 2, 30)
            for kind in ("startup", "readiness", "liveness"):
                probe = container_of(relay_template(objects))[f"{kind}Probe"]["httpGet"]
                with urllib.request.urlopen("http://127.0.0.1:{port}{path}".format(**probe)) as got:
                    assert got.status == 200
            body = COMPLETION | {"max_tokens": 90, "stream": True}
            streams = []
            while not first.client_requests():
                streams.append(router.open("/v1/completions", body))
            first.kill_whole()
            assert {text_of(stream) for stream in streams} == {expected_text(90)}
            assert second.client_requests()
            prometheus.check_panels(objects, of_the_relay=True)
            # Past the twelve failed checks after which the router gives a worker up.
            holds_for(lambda: router.status_of("/v1/completions", COMPLETION) == 200, 14)
            assert healthy() == 1
            with replica("127.0.0.1"):
                wait_until(lambda: healthy() == 2, 30)
            assert not [name for name in prometheus.firing() if "Relay" in name]
        finally:
            relay.terminate()
    assert relay.returncode == 0
