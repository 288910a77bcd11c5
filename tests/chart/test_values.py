"""Bad values are refused, with a message that names them."""

import json

import pytest
import yaml

from tests.chart.helm import CHART, helm


def routed(**router):
    return {"router": {"enabled": True, **router}}


def relayed(**relay):
    return routed(relay={"enabled": True, **relay})


def scaled(**autoscaling):
    return {"autoscaling": {"enabled": True, **autoscaling}}


REFUSALS = [
    ({"model": ""}, "model is required"),
    ({"model": "org/name --port 1"}, "/model"),
    ({"replicaCount": 2}, "'replicaCount' not allowed"),
    ({"drain": {"delay": 5}}, "'delay' not allowed"),
    ({"replicas": -1}, "'/replicas': minimum"),
    ({"nodes": 0}, "'/nodes': minimum"),
    ({"gpu": {"count": 0.5}}, "'/gpu/count': got number, want integer"),
    ({"image": {"tag": 1.10}}, "'/image/tag': got number, want string"),
    ({"ports": {"health": "health"}}, "'/ports/health': got string, want integer"),
    ({"ports": {"grpc": 70000}}, "'/ports/grpc': maximum"),
    ({"ports": {"grpc": 30002}}, "ports.grpc and ports.health must differ"),
    ({"shm": {"size": "8GB"}}, "/shm/size"),
    ({"drain": {"timeoutSeconds": "60s"}}, "'/drain/timeoutSeconds': got string, want integer"),
    ({"drain": {"timeoutSeconds": None}}, "missing property 'timeoutSeconds'"),
    ({"health": {"stallTimeoutSeconds": 180}}, "hangTimeoutSeconds must be longer"),
    ({"disaggregationMode": "both"}, "must be one of '', 'prefill', 'decode'"),
    ({"rollout": {"maxUnavailable": "0%"}}, "cannot both be 0"),
    ({"secrets": {"apiKey": "the key itself"}}, "'/secrets/apiKey': got string, want object"),
    ({"tls": {"verifyClients": True}}, "need tls.secretName"),
    ({"extraEnv": [{"name": "A", "value": 1}]}, "'/extraEnv/0/value': got number, want string"),
    ({"extraArgs": ["--port", 8000]}, "extraArgs has --port: set the value ports.grpc"),
    ({"extraArgs": ["--drain-timeout=600"]}, "set the value drain.timeoutSeconds"),
    ({"extraArgs": ["--api-key", "key"]}, "set the value secrets.apiKey"),
    ({"resources": {"limits": {"nvidia.com/gpu": 2}}}, "set gpu.count instead"),
    ({"podLabels": {"app.kubernetes.io/component": "llm"}}, "the chart's selectors use it"),
    ({"disaggregationMode": "decode", "networkPolicy": {"enabled": True}}, "networkPolicy.peers"),
    ({"monitoring": {"alerts": {"errorRatio": 5}}}, "'/monitoring/alerts/errorRatio': maximum"),
    ({"monitoring": {"alerts": {"enabled": True, "disabled": ["Hung"]}}}, "disabled has Hung"),
    ({"podLabels": {"smg-grpc-servicer/model": "a"}}, "cannot set smg-grpc-servicer/model"),
    ({"modelId": "org/name"}, "/modelId"),
    ({"networkPolicy": {"directClients": True}}, "/networkPolicy/directClients"),
    ({"model": "/models/a", "revision": "v1"}, "revision needs a model on the hub"),
    ({"revision": 1234567}, "'/revision': got number, want string"),
    ({"revision": "a", "extraArgs": ["--revision", "b"]}, "extraArgs has --revision, and"),
    ({"adapters": [{"name": "a=b", "path": "c"}]}, "/adapters/0/name"),
    ({"adapters": [{"name": "a", "path": each} for each in "bc"]}, "the name a twice"),
    ({"hub": {"endpoint": "hub.invalid"}}, "/hub/endpoint"),
    ({"hub": {"endpoint": "http://a"}, "extraEnv": [{"name": "HF_ENDPOINT"}]}, "extraEnv has HF_"),
    ({"download": {"enabled": True}}, "download.enabled needs cache."),
    (
        {"model": "/m", "download": {"enabled": True}, "cache": {"existingClaim": "a"}},
        "has nothing to fetch",
    ),
    ({"tracing": {"enabled": True}}, "tracing.endpoint is required"),
    ({"tracing": {"endpoint": "http://collector:4317"}}, "/tracing/endpoint"),
    ({"monitoring": {"objectives": {"availability": 99.9}}}, "/objectives/availability"),
    ({"monitoring": {"objectives": {"firstTokenSeconds": 3}}}, "must be an edge of the histogram"),
    ({"monitoring": {"latencyBuckets": [1, 2]}}, "one of 1, 2. monitoring.latencyBuckets"),
    ({"enabled": False}, "only a parent chart acts on"),
    ({"fullnameOverride": "7b"}, "/fullnameOverride"),
    ({"commonLabels": {"app.kubernetes.io/name": "llm"}}, "commonLabels cannot set"),
    ({"nodes": 2, "recovery": {"engineRestarts": 1}}, "engineRestarts must be 0 or auto"),
    ({"recovery": {"engineRestarts": "3"}}, "/recovery/engineRestarts"),
    ({"recovery": {"releaseOnStall": "on"}}, "must be one of 'auto', true, false"),
    ({"extraArgs": ["--engine-restarts", 1]}, "set the value recovery.engineRestarts"),
    ({"extraEnv": [{"name": "SMG_SERVICER_OPEN_ADMIN"}]}, "set the value openAdmin"),
    ({"kvEvents": {"enabled": True, "port": 30001}}, "kvEvents.port and ports.metrics"),
    ({"kvEvents": {"enabled": True}, "extraArgs": ["--kv-events-config={}"]}, "keep one"),
    ({"nodes": 2, "minReadySeconds": 5}, "a LeaderWorkerSet has no such field"),
    ({"cache": {"existingClaim": "a", "hostPath": "/b"}}, "set only one of cache."),
    ({"cache": {"hostPath": "models"}}, "/cache/hostPath"),
    ({"sidecars": [{"image": "a"}]}, "'/sidecars/0': missing property 'name'"),
    ({"sidecars": [{"name": "servicer"}]}, "another container's name"),
    ({"gpu": {"claim": "gpus"}}, "must be in resourceClaims"),
    ({"gpu": {"claim": "a", "count": 0}, "resourceClaims": [{"name": "a"}]}, "needs gpu.count"),
    ({"pairedWith": "y"}, "pairedWith needs disaggregationMode"),
    ({"pairedWith": "x", "disaggregationMode": "decode"}, "x is this one"),
    (routed() | {"disaggregationMode": "decode"}, "must find both sides"),
    (routed() | {"secrets": {"apiKey": {"name": "keys"}}}, "cannot go with secrets.apiKey"),
    (routed() | {"tls": {"secretName": "tls"}}, "in plaintext and without a key"),
    (routed() | {"probes": {"readiness": {"successThreshold": 3}}}, "must be at least 7"),
    (routed(image={"tag": ""}), "router.image.tag is required"),
    (routed(policy="fastest"), "/router/policy"),
    (routed(ports={"http": 29000}), "router.ports.http and router.ports.metrics must differ"),
    (routed(extraArgs=["--port=80"]), "router.extraArgs has --port: set the value router.ports"),
    (routed(podLabels={"app.kubernetes.io/name": "a"}), "router.podLabels cannot set"),
    ({"router": {"relay": {"enabled": True}}}, "needs router.enabled"),
    (
        relayed() | {"disaggregationMode": "decode", "pairedWith": "y"},
        "half of a pair's request is in the peer",
    ),
    (relayed(ports={"metrics": 29000}), "router.relay.ports.metrics must differ"),
    (relayed(ports={"first": 28000}), "must be below router.relay.ports.first"),
    (relayed(extraArgs=["--workers=2"]), "set the value router.relay.workers"),
    (scaled(minReplicas=0), "'/autoscaling/minReplicas': minimum"),
    (scaled(minReplicas=5), "cannot be above autoscaling.maxReplicas"),
    (scaled(kvUsageRatio=70), "/autoscaling/kvUsageRatio"),
    (scaled(queuedRequests=0, kvUsageRatio=0), "kvUsageRatio cannot both be 0"),
    (scaled(kind="keda"), "keda.serverAddress is required"),
    (scaled(keda={"serverAddress": "prometheus:9090"}), "/autoscaling/keda/serverAddress"),
    (scaled(keda={"metadata": {"query": "up"}}), "metadata cannot set query"),
]


@pytest.mark.parametrize(("values", "message"), REFUSALS, ids=[row[1] for row in REFUSALS])
def test_a_bad_value_is_refused(values, message):
    result = helm("template", "x", CHART, values={"model": "org/name", **values})
    assert result.returncode != 0
    assert message in result.stderr


def test_the_schema_has_no_value_that_values_yaml_does_not_show():
    def missing(schema, values, path):
        schema = whole["definitions"].get(schema.get("$ref", "").rpartition("/")[2], schema)
        for name, inner in schema.get("properties", {}).items():
            if name not in values:
                yield path + name
            elif isinstance(values[name], dict):
                yield from missing(inner, values[name], f"{path}{name}.")

    whole = json.loads((CHART / "values.schema.json").read_text())
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    optional = ("resources.limits", "resources.claims")
    parts = ("", "download.", "router.", "router.relay.")
    expected = {"global", *(part + name for part in parts for name in optional)}
    assert set(missing(whole, values, "")) == expected
