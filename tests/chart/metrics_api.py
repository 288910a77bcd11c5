"""A stand-in for prometheus-adapter: a custom metrics API with its default rule, a sum by pod."""

import contextlib
import datetime
import http.server
import json
import ssl
import threading
import urllib.parse

from tests.chart.certificates import tls_secret
from tests.chart.helm import NAMESPACE

GROUP, VERSION = "custom.metrics.k8s.io", "v1beta2"


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        if url.path == f"/apis/{GROUP}/{VERSION}":
            resource = {"name": "pods/any", "namespaced": True, "kind": "MetricValueList"}
            resources = [{**resource, "verbs": ["get"]}]
            return self.reply("APIResourceList", "v1", resources=resources)
        if "/pods/" not in url.path:
            return self.send_error(404)
        selector = dict(urllib.parse.parse_qsl(url.query)).get("metricLabelSelector", "")
        labels = dict(pair.split("=") for pair in selector.split(",") if pair)
        name = url.path.rpartition("/")[2]
        items = [_value(pod, server, name, labels) for pod, server in self.server.pods.items()]
        return self.reply("MetricValueList", f"{GROUP}/{VERSION}", items=items)

    def reply(self, kind, version, **fields):
        body = json.dumps({"kind": kind, "apiVersion": version, **fields}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _value(pod, server, name, labels):
    return {
        "describedObject": {"kind": "Pod", "namespace": NAMESPACE, "name": pod},
        "metric": {"name": name},
        "timestamp": f"{datetime.datetime.now(datetime.UTC):%Y-%m-%dT%H:%M:%SZ}",
        "value": f"{server.metric(name.removeprefix('smg_servicer_'), **labels):f}",
    }


@contextlib.contextmanager
def serving_metrics(directory, cluster, pods):
    """`pods` maps their names to the servers that are scraped for them."""
    secret, chain = tls_secret(), directory / "metrics-api.pem"
    chain.write_text(secret["tls.key"] + secret["tls.crt"])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(chain)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.pods, server.socket = pods, context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        objects = _registration(server.server_port)
        try:
            cluster.kubectl("create", "-f", "-", objects=objects)
            cluster.kubectl("wait", "--for=condition=Available", f"apiservice/{VERSION}.{GROUP}")
            yield
        finally:
            # An API that has stopped answering would break discovery for later tests.
            cluster.attempt("delete", "-f", "-", objects=objects)
            server.shutdown()


def _registration(port):
    service = {"type": "ExternalName", "externalName": "localhost"}
    api = {
        "group": GROUP,
        "version": VERSION,
        "service": {"namespace": NAMESPACE, "name": "metrics", "port": port},
        "insecureSkipTLSVerify": True,
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
    }
    return [
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "metrics"}, "spec": service},
        {
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {"name": f"{VERSION}.{GROUP}"},
            "spec": api,
        },
    ]
