"""A real kube-apiserver over etcd, on loopback. It has no nodes, and no controllers by itself."""

import contextlib
import json
import secrets
import time

from cryptography.hazmat.primitives.asymmetric import rsa

from tests.chart.certificates import pem_of
from tests.chart.helm import CHART, NAMESPACE, as_pod, helm
from tests.chart.tools import attempt, daemon, program
from tests.support.server import free_ports
from tests.support.waiting import wait_until

_CUSTOM_KINDS = {
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "PodMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "ScaledObject": "keda.sh/v1alpha1",
}


class Cluster:
    def __init__(self, directory):
        self.directory = directory
        self.kubeconfig = directory / "kubeconfig"

    def attempt(self, *arguments, objects=()):
        flags = ("--kubeconfig", self.kubeconfig, "--cache-dir", self.directory / "cache")
        text = "\n".join(map(json.dumps, objects))
        return attempt(program("kubectl"), *flags, "--namespace", NAMESPACE, *arguments, input=text)

    def kubectl(self, *arguments, objects=()):
        result = self.attempt(*arguments, objects=objects)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def dry_run(self, objects):
        flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
        return self.attempt("apply", *flags, "--filename", "-", objects=objects)

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "--output=json"))

    def install(self, release, verb="install", chart=CHART, **values):
        """Return the chart's notes."""
        values = {"model": "org/name", **values}
        result = helm(verb, release, chart, values=values, kubeconfig=self.kubeconfig)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def pods(self, release, part):
        labels = f"app.kubernetes.io/instance={release},app.kubernetes.io/name={part}"
        return json.loads(self.kubectl("get", "pods", "--selector", labels, "--output=json"))[
            "items"
        ]

    def rollouts(self):
        """While this lasts, the real controllers make and delete the pods of Deployments."""
        return daemon(
            self.directory / "controllers.log",
            *(program("kube-controller-manager"), f"--kubeconfig={self.kubeconfig}"),
            *("--controllers=deployment,replicaset", "--leader-elect=false", "--secure-port=0"),
        )

    def add_pod(self, template, name, address, ready=True):
        self.kubectl("create", "-f", "-", objects=[as_pod(template, name)])
        self.report(name, address, ready)

    def report(self, pod, address, ready, since_hours=0):
        """As a kubelet would."""
        since = time.strftime("%FT%TZ", time.gmtime(time.time() - 3600 * since_hours))
        conditions = [{"type": "Ready", "status": str(ready), "lastTransitionTime": since}]
        status = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}
        patch = json.dumps({"status": {**status, "conditions": conditions}})
        self.kubectl("patch", "pod", pod, "--subresource=status", "--type=merge", "-p", patch)

    def kubeconfig_of(self, account):
        config = json.loads(self.kubeconfig.read_text())
        config["users"][0]["user"]["token"] = self.kubectl("create", "token", account).strip()
        path = self.directory / f"kubeconfig-{account}"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path


@contextlib.contextmanager
def running_cluster(directory):
    cluster, port, token = Cluster(directory), free_ports(), secrets.token_hex(16)
    clients, peers = f"http://127.0.0.1:{port + 1}", f"http://127.0.0.1:{port + 2}"
    key, tokens = directory / "accounts.key", directory / "tokens.csv"
    key.write_text(pem_of(rsa.generate_private_key(65537, 2048)))
    tokens.write_text(f"{token},tests,tests,system:masters\n")
    cluster.kubeconfig.touch(0o600)
    cluster.kubeconfig.write_text(json.dumps(_kubeconfig(port, token)))
    etcd = [
        *(program("etcd"), f"--data-dir={directory}/etcd", f"--initial-cluster=default={peers}"),
        *(f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
        *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
    ]
    apiserver = [
        *(program("kube-apiserver"), f"--etcd-servers={clients}", f"--secure-port={port}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
        *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
        *(f"--cert-dir={directory}", f"--token-auth-file={tokens}", "--authorization-mode=RBAC"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        "--service-account-issuer=tests",
    ]
    with (
        daemon(directory / "etcd.log", *etcd) as check_etcd,
        daemon(directory / "apiserver.log", *apiserver) as check_apiserver,
    ):

        def is_ready():
            check_etcd()
            check_apiserver()
            return cluster.attempt("get", "--raw", "/readyz").returncode == 0

        wait_until(is_ready, 90, "the kube-apiserver")
        _prepare(cluster)
        yield cluster


def _kubeconfig(port, token):
    server = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "tests", "cluster": server}],
        "users": [{"name": "tests", "user": {"token": token}}],
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
        "current-context": "tests",
    }


def _prepare(cluster):
    levels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("warn", "enforce")}
    objects = [
        {
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": {"name": NAMESPACE, "labels": levels},
        },
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}},
        *(_definition(kind, *api.split("/")) for kind, api in _CUSTOM_KINDS.items()),
    ]
    cluster.kubectl("create", "--filename", "-", objects=objects)
    cluster.kubectl("wait", "--for=condition=Established", "--all", "customresourcedefinitions")


def _definition(kind, group, version):
    """It registers the kind only. The projects' own schemas are in no package that we install."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
