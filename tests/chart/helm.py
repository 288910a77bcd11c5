"""Rendering the chart, and finding things in the result."""

import json
import os

import yaml

from tests.chart.tools import attempt, program
from tests.support.server import ROOT

CHART = ROOT / "charts" / "smg-grpc-servicer"
EXAMPLES = sorted(path.stem for path in (CHART / "examples").glob("*.yaml"))
NAMESPACE = "models"
# The label app.kubernetes.io/name of what belongs to the servers, and to the router.
SERVERS, ROUTER = "smg-grpc-servicer", "smg-router"
MODEL_LABEL = "smg-grpc-servicer/model"


def example(name):
    return yaml.safe_load((CHART / "examples" / f"{name}.yaml").read_text())


def helm(*arguments, values, kubeconfig=os.devnull):
    """Never with the kubeconfig of whoever runs the tests."""
    flags = ("--namespace", NAMESPACE, "--kubeconfig", kubeconfig, "--values", "-")
    return attempt(program("helm"), *arguments, *flags, input=json.dumps(values))


def render(release="x", **values):
    return render_chart(CHART, release, {"model": "org/name", **values})


def render_chart(chart, release, values):
    result = helm("template", release, chart, values=values)
    assert result.returncode == 0, result.stderr
    return [document for document in yaml.safe_load_all(result.stdout) if document]


def every(objects, kind, part=SERVERS):
    return [
        each
        for each in objects
        if each["kind"] == kind and each["metadata"]["labels"]["app.kubernetes.io/name"] == part
    ]


def one(objects, kind, part=SERVERS):
    [found] = every(objects, kind, part)
    return found


def pod_templates(objects):
    """The server's, then the follower's if there is one."""
    if every(objects, "Deployment"):
        return [one(objects, "Deployment")["spec"]["template"]]
    group = one(objects, "LeaderWorkerSet")["spec"]["leaderWorkerTemplate"]
    return [group["leaderTemplate"], group["workerTemplate"]]


def router_template(objects):
    return one(objects, "Deployment", ROUTER)["spec"]["template"]


def relay_template(objects):
    """The router's pod, as if its sidecar were its only container."""
    template = router_template(objects)
    return {
        **template,
        "spec": {**template["spec"], "containers": template["spec"]["initContainers"]},
    }


def container_of(template):
    """The first, which is also the one that `kubectl exec` takes."""
    return template["spec"]["containers"][0]


def as_pod(template, name):
    metadata = {**template["metadata"], "name": name, "namespace": NAMESPACE}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def selects(labels, template):
    return labels.items() <= template["metadata"]["labels"].items()


def alert_rules(objects):
    [group] = one(objects, "PrometheusRule")["spec"]["groups"]
    return {rule["alert"]: rule for rule in group["rules"] if "alert" in rule}


def dashboard_of(objects):
    [text] = one(objects, "ConfigMap")["data"].values()
    return json.loads(text)
