"""Real SGLang, started as the chart says, under a kubelet's probes and a real Prometheus.

A start takes a minute, so these tests share one, and follow it from loading to exit in order.
"""

import json
import re
import signal
import time

import grpc
import pytest
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from tests.chart.certificates import tls_secret
from tests.chart.helm import alert_rules, dashboard_of, example, one, pod_templates, render
from tests.chart.kubelet import Container, loopback_values
from tests.chart.prometheus import POD, running_prometheus
from tests.support.calls import completes, failure, generate_request
from tests.support.models import tiny_gpt2
from tests.support.server import free_ports
from tests.support.waiting import holds_until, wait_until

KEYS = {"api-key": "client key", "admin-api-key": "admin key"}
ALL_PROBES = {"startup", "readiness", "liveness"}
DRAIN_DELAY = 4


@pytest.fixture(scope="module")
def objects():
    watched = {part: {"enabled": True} for part in ("podMonitor", "alerts", "dashboard")}
    watched["alerts"] |= {
        "stalledSeconds": 1,
        "stalls": 1,
        "engineRestarts": 1,
        "outageSeconds": 600,
    }
    return render(
        **{**example("mutual-tls"), **loopback_values(), "model": tiny_gpt2()},
        health={"stallTimeoutSeconds": 4, "hangTimeoutSeconds": 14},
        logFormat="json",
        kvEvents={"enabled": True, "port": free_ports(1)},
        drain={"delaySeconds": DRAIN_DELAY},
        monitoring={**watched, "intervalSeconds": 1, "sglangMetrics": True},
    )


@pytest.fixture(scope="module")
def tls():
    return tls_secret()


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, objects):
    with running_prometheus(tmp_path_factory.mktemp("prometheus"), objects) as running:
        yield running


@pytest.fixture(scope="module")
def starting(tmp_path_factory, objects, tls, prometheus):
    secrets = {"servicer-keys": KEYS, "servicer-tls": tls}
    with Container(tmp_path_factory.mktemp("pod"), *pod_templates(objects), secrets) as container:
        wait_until(lambda: container.probe("liveness"), 60, "the health port")
        yield container


@pytest.fixture
def pod(starting):
    return starting.wait_ready()


@pytest.fixture
def call(pod, tls):
    def send(method, request, key=KEYS["api-key"], files=("ca.crt", "tls.key", "tls.crt")):
        credentials = grpc.ssl_channel_credentials(*(tls[name].encode() for name in files))
        stub = SglangSchedulerStub(pod.connect(credentials=credentials))
        metadata = [("authorization", f"Bearer {key}")]
        return getattr(stub, method)(request, metadata=metadata, timeout=180)

    return send


@pytest.fixture
def generate(call):
    return lambda tokens, **options: call("Generate", generate_request(tokens=tokens), **options)


def test_only_liveness_passes_until_the_server_is_warm(starting, prometheus):
    phases = set()

    def is_serving():
        passing = starting.passing()
        # Read after the probes: if it has not begun to serve now, it had not then.
        phase = starting.status().phase
        phases.add(phase)
        assert phase == "serving" or passing == {"liveness"}
        # Probing without a pause would take a core from the load.
        time.sleep(0.2)
        return phase == "serving"

    wait_until(is_serving, 300, "the server to start")
    assert "loading" in phases
    assert starting.passing() == ALL_PROBES
    assert prometheus.query('max_over_time(smg_servicer_phase{phase="loading"}[10m]) == 1')


def test_it_serves_those_who_have_the_secrets(generate):
    assert len(completes(generate(8))[0].output_ids) == 8
    assert failure(generate, 8, key="wrong")[0] == "UNAUTHENTICATED"
    assert failure(generate, 8, files=["ca.crt"])[0] == "UNAVAILABLE"


def test_every_series_that_an_alert_names_is_scraped_and_none_fires(objects, pod, prometheus):
    for name, rule in alert_rules(objects).items():
        selectors = re.findall(r"[\w:]+\{[^}]*\}", rule["expr"])
        assert selectors, name
        # This pod has no relay before it.
        for selector in (each for each in selectors if "_relay_" not in each):
            wait_until(lambda selector=selector: prometheus.query(selector), what=selector)
    [group] = prometheus.get("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    assert prometheus.firing() == {}


def test_every_series_that_an_autoscaler_names_is_scraped(pod, prometheus):
    hpa = one(render(autoscaling={"enabled": True}), "HorizontalPodAutoscaler")["spec"]
    assert len(hpa["metrics"]) == 2
    for metric in (each["pods"]["metric"] for each in hpa["metrics"]):
        labels = {"pod": POD, **metric.get("selector", {}).get("matchLabels", {})}
        matchers = ",".join(f'{name}="{value}"' for name, value in labels.items())
        assert len(prometheus.query(f"{metric['name']}{{{matchers}}}")) == 1
    triggers = one(render(**example("autoscaling")), "ScaledObject")["spec"]["triggers"]
    # KEDA takes exactly one element.
    assert [len(prometheus.query(each["metadata"]["query"])) for each in triggers] == [1, 1]


def test_every_panel_has_data(objects, generate, prometheus):
    completes(generate(8))
    values = {"job": "models/smg-x", "pod": POD}
    for variable in dashboard_of(objects)["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        found = wait_until(lambda series=series: prometheus.results(series))
        assert {each["metric"][label] for each in found} == {values[label]}
    prometheus.check_panels(objects)


def test_a_frozen_scheduler_is_restarted_in_place_and_the_alerts_tell(pod, generate, prometheus):
    def is_live():
        return pod.probe("liveness")

    stream = generate(900)
    next(stream)
    with pod.frozen("scheduler"):
        holds_until(is_live, lambda: pod.probe("readiness") is False)
        assert pod.passing() == {"startup", "liveness"}
        stalled = wait_until(lambda: prometheus.firing().get("SmgServicerRankStalled"))
        assert f"Rank 0 of {POD}" in stalled["annotations"]["summary"]
        holds_until(is_live, lambda: pod.metric("engine_restarts_total", cause="hang") == 1)
    holds_until(is_live, lambda: pod.probe("readiness"), 180)
    assert len(completes(stream)[0].output_ids) == 900
    # A scrape may also have caught the rank while it was hung.
    expected = {"SmgServicerEngineRestarts", "SmgServicerReplicaFlapping"}
    wait_until(lambda: set(prometheus.firing()) - {"SmgServicerRankHung"} == expected)


def test_kv_events_are_published(pod, call, generate):
    events = call("SubscribeKvEvents", common_pb2.SubscribeKvEventsRequest())
    completes(generate(8))
    assert any(event.HasField("stored") for batch in events for event in batch.events)
    events.cancel()


def test_sigterm_fails_only_readiness_and_lets_requests_finish(pod, generate):
    stream = generate(900)
    next(stream)
    pod.process.send_signal(signal.SIGTERM)
    wait_until(lambda: pod.probe("readiness") is False, 2)
    assert pod.passing() == {"startup", "liveness"}
    # A router that has not heard of the deletion yet still gets its answer.
    assert len(completes(generate(2))[0].output_ids) == 2
    # Held back, so that it outlasts the delay however fast this machine is.
    with pod.frozen("scheduler"):
        wait_until(lambda: pod.status().phase_age_seconds > DRAIN_DELAY + 1)
        assert pod.metric("requests_in_flight") == 1
        assert failure(generate, 2) == ("UNAVAILABLE", "the server is draining")
    assert len(completes(stream)[0].output_ids) == 900
    assert pod.wait_exit(pod.template["spec"]["terminationGracePeriodSeconds"]) == 0


def test_every_line_of_its_life_was_json(starting):
    lines = [json.loads(line) for line in starting.log.splitlines()]
    processes = {line["process"] for line in lines}
    assert {"supervisor", "manager", "scheduler dp0 tp0 pp0"} <= processes
