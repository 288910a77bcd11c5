"""What the rendered objects say, and that they agree with each other and with the server."""

import json
import re
import sys

import pytest
import yaml

from smg_grpc_servicer import __version__
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.supervisor import shutdown, supervisor
from tests.chart.helm import (
    CHART,
    EXAMPLES,
    MODEL_LABEL,
    container_of,
    example,
    one,
    pod_templates,
    render,
    router_template,
    selects,
)
from tests.chart.kubelet import port_named, resolve, settings_of
from tests.chart.tools import run
from tests.support.server import ROOT

PARSE_WITH_SGLANG = """
import argparse, json, sys
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(parser)
parsed = {name: vars(parser.parse_args(argv)) for name, argv in json.load(sys.stdin).items()}
print(json.dumps(parsed, default=str))
"""


def test_the_default_is_one_gpu_on_this_version_of_the_image():
    objects = render()
    kinds = {"Deployment", "Service", "PodDisruptionBudget", "NetworkPolicy"}
    assert {each["kind"] for each in objects} == kinds
    [template] = pod_templates(objects)
    container = container_of(template)
    assert container["image"] == f"smg-grpc-servicer:{__version__}"
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert "--device=cuda" in container["args"]
    assert settings_of(template).host == "0.0.0.0"
    assert template["spec"]["enableServiceLinks"] is False
    assert one(objects, "Deployment")["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0


def test_the_chart_and_its_manual_have_the_packages_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (__version__, __version__)
    manual = (ROOT / "docs" / "kubernetes.md").read_text()
    assert set(re.findall(r"smg-grpc-servicer:([\d.]+\d)", manual)) == {__version__}


def test_shared_memory_is_memory_of_the_given_size():
    [template] = pod_templates(render(shm={"size": "3Gi"}))
    mounts = {each["mountPath"]: each["name"] for each in container_of(template)["volumeMounts"]}
    [volume] = [each for each in template["spec"]["volumes"] if each["name"] == mounts["/dev/shm"]]
    assert volume["emptyDir"] == {"medium": "Memory", "sizeLimit": "3Gi"}


def test_every_pod_is_probed_on_the_port_that_its_server_opens():
    templates = pod_templates(
        render(nodes=2, ports={"grpc": 9000, "metrics": 9100, "health": 9200})
    )
    for rank, template in enumerate(templates):
        settings = settings_of(template, rank)
        assert (settings.node_rank, settings.port, settings.health_port) == (rank, 9000, 9200)
        assert port_named(template, "metrics") == settings.metrics_port == 9100
        for kind in ("startup", "readiness", "liveness"):
            assert container_of(template)[f"{kind}Probe"]["grpc"] == {"port": 9200, "service": kind}


@pytest.mark.parametrize("drain", [{}, {"delaySeconds": 0, "timeoutSeconds": 3600}])
def test_the_grace_outlasts_the_slowest_shutdown(drain):
    [template] = pod_templates(render(drain=drain))
    settings = settings_of(template)
    exits = shutdown._WORKER_GRACE + shutdown._SCHEDULER_GRACE + supervisor._KILL_PATIENCE
    slowest = settings.drain_delay + settings.drain_timeout + exits
    assert slowest < template["spec"]["terminationGracePeriodSeconds"] < slowest + 10


def test_a_stream_gets_ten_minutes_from_the_server_and_from_the_router():
    objects = render(router={"enabled": True})
    settings, router = settings_of(*pod_templates(objects)), router_template(objects)
    assert (settings.drain_delay, settings.drain_timeout) == (10, 600)
    assert "--shutdown-grace-period-secs=610" in container_of(router)["args"]
    assert router["spec"]["terminationGracePeriodSeconds"] > 610
    assert one(objects, "Deployment")["spec"]["progressDeadlineSeconds"] > 610 + 1800


def model_label(**values):
    objects = render(router={"enabled": True}, **values)
    templates = (*pod_templates(objects), router_template(objects))
    [label] = {each["metadata"]["labels"][MODEL_LABEL] for each in templates}
    selected = [word for word in container_of(templates[-1])["args"] if MODEL_LABEL in word]
    assert selected == [f"{MODEL_LABEL}={label}"] * (2 if "pairedWith" in values else 1)
    return label


def test_the_model_label_changes_with_the_tokenizer_and_with_nothing_else():
    others = [
        {"model": "other/name"},
        {"extraArgs": ["--revision", "a"]},
        {"extraArgs": ["--revision=b"]},
        {"extraArgs": ["--tokenizer-path", "org/tokenizer"]},
        {"revision": "c"},
        {"modelId": "7"},
    ]
    labels = {model_label(**values) for values in ({}, *others)}
    assert len(labels) == len(others) + 1
    pair = {"disaggregationMode": "decode", "pairedWith": "y"}
    tuned = {"nodes": 2, "servedModelName": "a", "extraArgs": ["--dp-size", 2], **pair}
    assert model_label(revision="a") == model_label(**others[1])
    assert model_label(**tuned) == model_label()
    assert model_label(model="other/name", modelId="7") == "7"


def test_the_drain_delay_outlasts_a_failing_readiness_probe():
    [template] = pod_templates(render())
    probe = container_of(template)["readinessProbe"]
    noticed = probe["periodSeconds"] * probe["failureThreshold"] + probe["timeoutSeconds"]
    assert settings_of(template).drain_delay > noticed


def test_a_slow_start_gets_all_of_its_time():
    objects = render(health={"startupTimeoutSeconds": 7201})
    probe = container_of(pod_templates(objects)[0])["startupProbe"]
    assert 7201 <= probe["periodSeconds"] * probe["failureThreshold"] < 7201 + 5
    assert one(objects, "Deployment")["spec"]["progressDeadlineSeconds"] > 7201


def test_each_secret_reaches_its_setting():
    names = ("hubToken", "apiKey", "adminApiKey", "tlsKeyPassword")
    secrets = {name: {"name": "keys", "key": name} for name in names}
    [template] = pod_templates(render(secrets=secrets, tls={"secretName": "tls"}))
    settings = settings_of(template)
    assert (settings.api_key, settings.admin_api_key) == ("keys/apiKey", "keys/adminApiKey")
    assert settings.ssl_keyfile_password == "keys/tlsKeyPassword"
    assert resolve(template, lambda name, key: key)[1]["HF_TOKEN"] == "hubToken"


def test_extra_arguments_arrive_as_they_were_written():
    extra = ["--context-length", 1048576, "--mem-fraction-static", 0.85, '--json={"a": "b: c"}']
    [template] = pod_templates(render(extraArgs=extra))
    assert settings_of(template).engine_argv[-len(extra) :] == list(map(str, extra))


@pytest.mark.parametrize(
    ("values", "restarts", "releases"),
    [
        ({}, 3, "off"),
        ({"replicas": 2}, 3, "on"),
        ({"autoscaling": {"enabled": True}}, 3, "on"),
        ({"nodes": 2, "replicas": 2}, 0, "on"),
        ({"nodes": 2, "recovery": {"engineRestarts": 0}}, 0, "off"),
        ({"replicas": 2, "recovery": {"engineRestarts": 0, "releaseOnStall": False}}, 0, "off"),
        ({"recovery": {"engineRestarts": 9, "releaseOnStall": True}}, 9, "on"),
    ],
)
def test_recovery_follows_the_shape_of_the_fleet(values, restarts, releases):
    for rank, template in enumerate(pod_templates(render(**values))):
        # Left out, a 0 would become the server's own default.
        assert f"--engine-restarts={restarts}" in container_of(template)["args"]
        settings = settings_of(template, rank)
        assert (settings.engine_restarts, settings.release_on_stall) == (restarts, releases)


@pytest.mark.parametrize(
    ("values", "queues"),
    [
        ({}, "on"),
        ({"replicas": 2}, "off"),
        ({"autoscaling": {"enabled": True}}, "off"),
        ({"disaggregationMode": "decode"}, "off"),
        ({"nodes": 2}, "off"),
        ({"recovery": {"engineRestarts": 0}}, "off"),
        ({"recovery": {"queueWhileRecovering": False}}, "off"),
        ({"replicas": 2, "recovery": {"queueWhileRecovering": True}}, "on"),
    ],
)
def test_only_a_replica_that_is_alone_queues_while_it_recovers(values, queues):
    assert settings_of(pod_templates(render(**values))[0]).queue_while_recovering == queues


def test_the_other_recovery_values_default_as_the_server_does_and_reach_it():
    def chosen(settings):
        fields = ("resume_timeout", "restart_timeout", "standby", "open_admin")
        fields += ("weight_cache_mode", "warmup_timeout", "control_timeout")
        return [getattr(settings, field) for field in fields]

    assert chosen(settings_of(*pod_templates(render()))) == chosen(Settings())
    recovery = {"resumeTimeoutSeconds": 7, "restartTimeoutSeconds": 2_000_000, "standby": False}
    [template] = pod_templates(render(recovery=recovery | {"weightCache": True}, openAdmin=True))
    assert chosen(settings_of(template)) == [7, 2_000_000, "off", "on", "daemon", None, None]


def test_kv_events_in_extra_arguments_are_the_only_ones():
    flags = ["--enable-metrics", "--kv-events-config", '{"publisher": "zmq"}']
    argv = settings_of(*pod_templates(render(extraArgs=flags))).engine_argv
    assert [word for word in argv if "kv-events" in word or "zmq" in word] == flags[1:]


def test_sglang_understands_the_flags_of_every_example():
    argvs = {
        name: settings_of(pod_templates(render(**example(name)))[-1]).engine_argv
        for name in EXAMPLES
    }
    adapters = [{"name": "a", "path": "org/a"}, {"name": "b", "path": "/adapters/b"}]
    tracing = {"enabled": True, "endpoint": "collector:4317"}
    [template] = pod_templates(render(revision="v1", adapters=adapters, tracing=tracing))
    argvs["extras"] = settings_of(template).engine_argv
    output = run(sys.executable, "-c", PARSE_WITH_SGLANG, input=json.dumps(argvs))
    parsed = json.loads(output.splitlines()[-1])
    assert [parsed[name]["tp_size"] for name in ("cpu", "production", "multi-node")] == [1, 2, 16]
    assert {
        "revision": "v1",
        "enable_lora": True,
        "lora_paths": ["a=org/a", "b=/adapters/b"],
        "enable_trace": True,
        "otlp_traces_endpoint": "collector:4317",
    }.items() <= parsed["extras"].items()
    assert parsed["multi-node"]["nnodes"] == 2
    assert parsed["multi-node"]["dist_init_addr"] == "127.0.0.1:20000"
    assert parsed["decode"]["disaggregation_mode"] == "decode"
    assert json.loads(parsed["production"]["kv_events_config"])["publisher"] == "zmq"


def test_followers_are_watched_and_protected_but_get_no_requests():
    objects = render(nodes=2, monitoring={"podMonitor": {"enabled": True}})
    leader, follower = pod_templates(objects)
    service = one(objects, "Service")
    assert service["spec"]["clusterIP"] == "None"
    assert selects(service["spec"]["selector"], leader)
    assert not selects(service["spec"]["selector"], follower)
    # The controller would take over a Service that had the group's name.
    assert service["metadata"]["name"] != one(objects, "LeaderWorkerSet")["metadata"]["name"]
    for kind in ("PodMonitor", "PodDisruptionBudget"):
        labels = one(objects, kind)["spec"]["selector"]["matchLabels"]
        assert selects(labels, leader)
        assert selects(labels, follower)
        assert not selects(labels, pod_templates(render("other"))[0])


def test_the_router_is_told_the_bootstrap_port_of_a_prefill_server():
    [template] = pod_templates(render(disaggregationMode="prefill", ports={"bootstrap": 9001}))
    assert template["metadata"]["annotations"] == {"sglang.ai/bootstrap-port": "9001"}
    assert "--disaggregation-bootstrap-port=9001" in settings_of(template).engine_argv


def test_long_release_names_stay_apart_and_leave_room_for_a_stateful_set():
    first, second = (
        one(render("r" * 52 + last, nodes=2), "LeaderWorkerSet")["metadata"]["name"]
        for last in "ab"
    )
    assert first != second
    assert len(f"{first}-999") <= 52
