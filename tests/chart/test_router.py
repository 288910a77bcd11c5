"""The chart's router, finding scripted servers through a real kube-apiserver.

The first tests share one router, and follow it from its start to its exit in order.
"""

import contextlib
import json
import os
import re
import signal
import sys
import time
import urllib.request
import uuid
from types import SimpleNamespace

import pytest

from tests.chart.helm import (
    ROUTER,
    container_of,
    example,
    one,
    pod_templates,
    render,
    router_template,
    selects,
)
from tests.chart.kubelet import ScriptedContainer, loopback_values, port_named
from tests.chart.router_pod import ADMIN_KEY, KEY, RouterPod, loopback_router
from tests.chart.tools import daemon
from tests.scripted.scheduler import expected_tokens
from tests.scripted.server import ScriptedServer
from tests.support.models import copy_tokenizer, decode, distilgpt2, encode
from tests.support.server import free_ports
from tests.support.traces import SpanCollector, attributes_of
from tests.support.waiting import holds_until, wait_until

# Token 0. A scripted scheduler counts up from it, and the first 94 tokens are plain characters.
COMPLETION = {"model": "scripted", "prompt": "!", "max_tokens": 8}
ADDRESS = "127.0.0.1"


@pytest.fixture(scope="module")
def fleet(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fleet")
    values = {**loopback_values(), "router": loopback_router(apiKey={"name": "keys"})}
    values["health"] = {"stallTimeoutSeconds": 2}
    notes, objects = cluster.install("fleet", **values), render("fleet", **values)
    [template] = pod_templates(objects)
    with (
        ScriptedContainer(directory, template) as server,
        RouterPod(directory, cluster, router_template(objects)) as router,
    ):
        copy_tokenizer(distilgpt2(), server.model)
        router.wait_for("startup")
        yield SimpleNamespace(server=server.wait_ready(), router=router, notes=notes)


@pytest.fixture(scope="module")
def router(cluster, fleet):
    assert (fleet.router.probe("liveness"), fleet.router.probe("readiness")) == (True, False)
    cluster.add_pod(fleet.server.template, "fleet-0", ADDRESS)
    fleet.router.wait_for("readiness")
    return fleet.router


def text_of(stream):
    events = [json.loads(line[5:]) for line in stream if line.startswith(b"data: {")]
    return "".join(choice["text"] for event in events for choice in event["choices"])


def expected_text(tokens):
    return decode(expected_tokens(encode(COMPLETION["prompt"]), tokens))


def admin_statuses(router, worker, server, key):
    spec = {"url": f"grpc://{server.address}"}
    calls = {
        "GET /workers": None,
        "POST /workers": spec,
        f"PUT /workers/{worker}": spec,
        f"PATCH /workers/{worker}": {"priority": 1},
        f"DELETE /workers/{worker}": None,
        "POST /v1/tokenizers": {"name": "other", "source": str(server.model)},
        "POST /flush_cache": {},
        "POST /start_profile": {},
    }
    return {
        call: router.status_of(call.split()[1], body, key=key, method=call.split()[0])
        for call, body in calls.items()
    }


def test_it_serves_a_completion_to_those_who_have_its_key(router):
    assert router.ask("/v1/completions", COMPLETION)["choices"][0]["text"] == expected_text(8)
    assert router.status_of("/v1/completions", COMPLETION, key="wrong") == 401


def test_only_its_admin_key_opens_its_worker_routes(fleet, router):
    [worker] = router.workers()
    for key in ("", "wrong", KEY):
        assert set(admin_statuses(router, worker["id"], fleet.server, key).values()) == {401}
    assert [each["id"] for each in router.workers()] == [worker["id"]]


def test_its_flush_works_and_its_metrics_need_no_key(router):
    assert router.ask("/flush_cache", {}, key=ADMIN_KEY)["workers_flushed"] == 1
    with router.open("/metrics", port="metrics", key="") as response:
        assert b"smg_" in response.read()


def test_with_no_keys_anyone_gets_completions_and_nobody_adds_a_worker(
    cluster, fleet, router, tmp_path
):
    values = {"host": ADDRESS, "ports": {"grpc": fleet.server.port}}
    values["router"] = loopback_router(adminApiKey={"name": ""})
    objects = render("fleet", **values)
    # A key that the chart drew would differ, and a GitOps tool would replace the router for ever.
    assert render("fleet", **values) == objects
    with RouterPod(tmp_path, cluster, router_template(objects)) as keyless:
        keyless.wait_for("readiness")
        for key in ("", "None", ADMIN_KEY):
            assert set(admin_statuses(keyless, uuid.uuid4(), fleet.server, key).values()) == {401}
        for port in ("health", "metrics"):
            assert keyless.status_of("/workers", {"url": "x"}, port=port) in (404, 405)
        assert keyless.status_of("/v1/models", key="") == 200
        answer = keyless.ask("/v1/completions", COMPLETION, key="")
        assert answer["choices"][0]["text"] == expected_text(8)
        assert not re.search("[0-9a-f]{64}", keyless.log_path.read_text())


def test_its_account_can_only_watch_the_namespaces_pods(cluster, fleet):
    def rights(account):
        user = f"--as=system:serviceaccount:models:{account}"
        return {" ".join(line.split()) for line in can_i("--list", user).splitlines()}

    def can_i(*arguments):
        return cluster.attempt("auth", "can-i", *arguments).stdout

    account = fleet.router.template["spec"]["serviceAccountName"]
    assert rights(account) - rights("default") == {"pods [] [] [list watch]"}
    user = f"--as=system:serviceaccount:models:{account}"
    assert can_i("list", "pods", "--all-namespaces", user).strip() == "no"


def test_it_notices_a_stall_and_its_end_without_the_kubelet(fleet, router):
    fleet.server.script(blocked=True)
    try:
        wait_until(lambda: not router.probe("readiness"), what="the router to drop the server")
        assert fleet.server.probe("readiness") is False
    finally:
        fleet.server.script(blocked=False, wait=False)
    wait_until(lambda: router.status_of("/v1/completions", COMPLETION) == 200, 10)


def test_a_stream_outlasts_the_shortest_unready_spell_and_the_pod_is_back_at_once(
    cluster, fleet, router
):
    probe = container_of(fleet.server.template)["readinessProbe"]
    spell = probe["periodSeconds"] * probe["successThreshold"]
    fleet.server.script(step_time=0.5)
    with router.open("/v1/completions", {**COMPLETION, "max_tokens": 90, "stream": True}) as stream:
        cluster.report("fleet-0", ADDRESS, ready=False)
        ready_at = time.monotonic() + spell
        wait_until(lambda: router.workers() == [], what="the router to drop the pod")
        holds_until(lambda: router.workers() == [], lambda: time.monotonic() >= ready_at)
        cluster.report("fleet-0", ADDRESS, ready=True)
        # Had it missed the change, it would look again only within a minute.
        wait_until(lambda: router.probe("readiness"), 5)
        assert fleet.server.metric("requests_in_flight") == 1
        fleet.server.script(step_time=0.0)
        assert text_of(stream) == expected_text(90)


def test_sigterm_fails_its_readiness_and_lets_requests_finish(fleet, router):
    fleet.server.script(step_time=0.5)
    with router.open("/v1/completions", {**COMPLETION, "max_tokens": 90, "stream": True}) as stream:
        router.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not router.probe("readiness"), 2)
        # A caller whose proxy has not heard of the deletion yet still gets its answer.
        assert router.status_of("/v1/completions", {**COMPLETION, "max_tokens": 1}) == 200
        wait_until(lambda: router.status_of("/v1/models") is None, what="the port to close")
        assert router.probe("liveness")
        fleet.server.script(step_time=0.0)
        assert text_of(stream) == expected_text(90)
    # Its drain ends with the last stream, long before the grace does.
    assert router.process.wait(30) == 0


def test_the_notes_and_the_service_lead_to_the_routers_api(cluster, fleet):
    name, port = re.search(r"http://([\w-]+)\.models\.svc:(\d+)/v1", fleet.notes).groups()
    service = cluster.get("service", name)["spec"]
    assert [(each["port"], each["targetPort"]) for each in service["ports"]] == [
        (int(port), "http")
    ]
    assert selects(service["selector"], fleet.router.template)
    assert not selects(service["selector"], fleet.server.template)


def test_servers_and_routers_are_never_taken_for_each_other():
    objects = render(**example("production"))
    [server], router = pod_templates(objects), router_template(objects)
    for kind in ("Deployment", "PodMonitor", "PodDisruptionBudget"):
        for part, own, other in (((), server, router), ((ROUTER,), router, server)):
            labels = one(objects, kind, *part)["spec"]["selector"]["matchLabels"]
            assert (selects(labels, own), selects(labels, other)) == (True, False)
    [endpoint] = one(objects, "PodMonitor", ROUTER)["spec"]["podMetricsEndpoints"]
    assert port_named(router, endpoint["port"]) == 29000
    assert endpoint["relabelings"][0]["replacement"] == "models/smg-x-router"


def test_a_pairs_router_finds_both_sides_and_the_bootstrap_port(cluster, tmp_path):
    local = loopback_values()
    local["ports"]["bootstrap"] = 9001
    sides = {
        "prefill": {**example("prefill"), **local, "extraArgs": [], "host": "127.0.0.2"},
        "decode": {**example("decode"), **local, "extraArgs": [], "router": loopback_router()},
    }
    with contextlib.ExitStack() as stack:
        for side, values in sides.items():
            cluster.install(side, **values)
            objects = render(side, **values)
            [template] = pod_templates(objects)
            stack.enter_context(ScriptedContainer(tmp_path, template))
            cluster.add_pod(template, f"{side}-0", values["host"])
        router = stack.enter_context(RouterPod(tmp_path, cluster, router_template(objects)))
        router.wait_for("startup")
        wait_until(lambda: router.status_of("/v1/models") and len(router.workers()) == 2, 60)
        found = {w["worker_type"]: (w["url"], w.get("bootstrap_port")) for w in router.workers()}
    port = local["ports"]["grpc"]
    assert found == {
        "prefill": (f"grpc://127.0.0.2:{port}", 9001),
        "decode": (f"grpc://127.0.0.1:{port}", None),
    }


def test_a_router_of_your_own_follows_the_leader_with_the_flags_from_the_notes(cluster, tmp_path):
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
        notes = cluster.install("routed", **values)
        flags = re.search(r"--service-discovery .*\\\n.*", notes)[0].replace("\\", "").split()
        leader, follower = pod_templates(render("routed", **values))
        server.wait_ready()
        cluster.add_pod(follower, "follower", "127.0.0.2")
        cluster.add_pod(leader, "leader", "127.0.0.1")

        port = free_ports(2)
        router = [
            *(sys.executable, "-m", "smg.launch_router", "--host=127.0.0.1", f"--port={port}"),
            *("--prometheus-host=127.0.0.1", f"--prometheus-port={port + 1}", *flags),
        ]
        environment = {**os.environ, "KUBECONFIG": str(cluster.kubeconfig), "HF_ENDPOINT": "none"}
        with daemon(tmp_path / "router.log", *router, env=environment) as check_running:
            assert wait_until(workers, 60) == [f"grpc://{server.address}"]
            cluster.report("leader", "127.0.0.1", ready=False)
            wait_until(lambda: workers() == [], 60, "the router to drop the pod")


def test_tracing_and_json_logs_reach_the_router_and_one_trace_has_both(cluster, tmp_path):
    with SpanCollector() as collector:
        values = {**loopback_values(), "router": loopback_router(), "logFormat": "json"}
        values["tracing"] = {"enabled": True, "endpoint": collector.address}
        cluster.install("traced", **values)
        objects = render("traced", **values)
        with (
            ScriptedContainer(tmp_path, *pod_templates(objects)) as server,
            RouterPod(tmp_path, cluster, router_template(objects)) as router,
        ):
            copy_tokenizer(distilgpt2(), server.model)
            cluster.add_pod(server.wait_ready().template, "traced-0", ADDRESS)
            router.wait_for("readiness")
            answer = router.ask("/v1/completions", COMPLETION)

            def own_spans():
                return [each for each in collector.spans if each.name == "text_completion scripted"]

            [own] = wait_until(own_spans)
            wait_until(lambda: own.parent_span_id in {each.span_id for each in collector.spans})
    assert attributes_of(own)["gen_ai.response.id"] == answer["id"]
    assert json.loads(router.log_path.read_text().splitlines()[-1])["level"]
