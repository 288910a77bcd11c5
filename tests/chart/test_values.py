"""Bad values are refused, with a message that names them."""

import json

import pytest
import yaml

from tests.chart.helm import CHART, helm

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
]


@pytest.mark.parametrize(("values", "message"), REFUSALS, ids=[row[1] for row in REFUSALS])
def test_a_bad_value_is_refused(values, message):
    result = helm("template", "x", CHART, values={"model": "org/name", **values})
    assert result.returncode != 0
    assert message in result.stderr


def test_the_schema_has_no_value_that_values_yaml_does_not_show():
    def missing(schema, values, path):
        for name, inner in schema.get("properties", {}).items():
            if name not in values:
                yield path + name
            elif isinstance(values[name], dict):
                yield from missing(inner, values[name], f"{path}{name}.")

    schema = json.loads((CHART / "values.schema.json").read_text())
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    assert set(missing(schema, values, "")) == {"global", "resources.limits", "resources.claims"}
