"""A real Prometheus, configured from the chart's PodMonitor and PrometheusRule."""

import contextlib
import json
import re
import urllib.parse
import urllib.request

from tests.chart.helm import (
    NAMESPACE,
    ROUTER,
    dashboard_of,
    one,
    pod_templates,
    relay_template,
    selects,
)
from tests.chart.kubelet import port_named
from tests.chart.tools import daemon, program
from tests.support.server import free_ports
from tests.support.waiting import wait_until

POD = "smg-x-0"


class Prometheus:
    def __init__(self, address):
        self.address = address

    def get(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=10) as response:
            return json.load(response)["data"]

    def query(self, expression):
        return self.get("query", query=expression)["result"]

    def results(self, expression):
        """Of a dashboard's expression."""
        values = {"__rate_interval": "5m", "job": "models/smg-x", "pod": POD}
        found = self.query(re.sub(r"\$(\w+)", lambda m: values[m[1]], expression))
        return [each for each in found if each["value"][1] != "NaN"]

    def check_panels(self, objects, *, of_the_relay=False):
        targets = [
            target
            for panel in dashboard_of(objects)["panels"]
            for target in panel.get("targets", [])
            if ("smg_servicer_relay_" in target["expr"]) == of_the_relay
            # A server has it only as it exits.
            and "failure_info" not in target["expr"]
        ]
        assert targets
        for target in targets:
            query = target["expr"].replace("${job}", "$job")
            found = wait_until(lambda query=query: self.results(query), what=query)
            labels = re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])
            assert set(labels) <= set(found[0]["metric"])
            # One misspelt side of an `or` would leave the whole with data.
            for selector in re.findall(r"[\w:]+\{[^}]*\}", query):
                assert self.results(selector), selector

    def firing(self):
        alerts = self.get("alerts")["alerts"]
        return {each["labels"]["alertname"]: each for each in alerts if each["state"] == "firing"}


def write_rules(directory, objects):
    path = directory / "rules.yaml"
    path.write_text(json.dumps(one(objects, "PrometheusRule")["spec"]))
    return path


@contextlib.contextmanager
def running_prometheus(directory, objects, *, of_the_relay=False, scrapes=None):
    config = directory / "prometheus.yaml"
    rules = str(write_rules(directory, objects))
    scrapes = scrapes or [_scrape_of_one_pod(objects, of_the_relay)]
    config.write_text(json.dumps({"rule_files": [rules], "scrape_configs": scrapes}))
    prometheus = Prometheus(f"127.0.0.1:{free_ports(1)}")
    flags = (f"--config.file={config}", f"--storage.tsdb.path={directory}/data")
    command = (program("prometheus"), *flags, f"--web.listen-address={prometheus.address}")
    with daemon(directory / "prometheus.log", *command) as check_running:

        def answers():
            check_running()
            with contextlib.suppress(OSError):
                return prometheus.query("vector(1)")

        wait_until(answers, 60, "Prometheus")
        yield prometheus


def _scrape_of_one_pod(objects, of_the_relay):
    monitor, [template] = one(objects, "PodMonitor")["spec"], pod_templates(objects)
    if of_the_relay:
        monitor, template = one(objects, "PodMonitor", ROUTER)["spec"], relay_template(objects)
    assert selects(monitor["selector"]["matchLabels"], template)
    endpoint = monitor["podMetricsEndpoints"][-1]
    return scrape_of(endpoint, {POD: f"127.0.0.1:{port_named(template, endpoint['port'])}"})


def scrape_of(endpoint, addresses):
    """As the Prometheus Operator would write it, with addresses by pod in place of discovery."""
    return {
        "job_name": f"replaced-by-the-relabeling-{min(addresses)}",
        "scrape_interval": endpoint["interval"],
        "metrics_path": endpoint["path"],
        "static_configs": [
            {"targets": [address], "labels": {"pod": pod, "namespace": NAMESPACE}}
            for pod, address in addresses.items()
        ],
        "relabel_configs": [
            {key.replace("targetLabel", "target_label"): value for key, value in rule.items()}
            for rule in endpoint["relabelings"]
        ],
    }
