"""Two replicas, the real router and a Prometheus on the chart's rules, for on-call drills.

Times are a fifth of the chart's defaults.
"""

import contextlib
import json
import time
import urllib.parse
from types import SimpleNamespace

import pytest

from tests.chart.clients import FAILURES, REACHED_US, Load
from tests.chart.helm import ROUTER, container_of, one, pod_templates, render, router_template
from tests.chart.kubelet import ScriptedContainer, loopback_values
from tests.chart.prometheus import running_prometheus, scrape_of
from tests.support.logs import request_lines
from tests.support.models import copy_tokenizer, distilgpt2
from tests.support.relay import Relay
from tests.support.router import Router
from tests.support.waiting import holds_for, wait_until

STALL, PATIENCE, FREEZE = 2, 4, 11
SYMPTOMS = ("SmgServicerNo", "SmgServicerAvailability", "SmgServicerLatency")


def rendered(*, has_a_relay):
    monitoring = {"podMonitor": {"enabled": True}, "intervalSeconds": 1}
    monitoring["alerts"] = {"enabled": True, "outageSeconds": 3, "stalledSeconds": 1}
    return render(
        **loopback_values(),
        replicas=2,
        router={"enabled": True, "policy": "round_robin", "relay": {"enabled": has_a_relay}},
        health={"stallTimeoutSeconds": STALL},
        probes={"readiness": {"periodSeconds": 1, "successThreshold": 7}},
        drain={"delaySeconds": 0, "timeoutSeconds": 0},
        monitoring=monitoring,
    )


def list_workers(path, servers):
    workers = [{"url": f"grpc://{server.address}"} for server in servers]
    path.with_suffix(".new").write_text(json.dumps({"version": 1, "workers": workers}))
    path.with_suffix(".new").replace(path)


@contextlib.contextmanager
def running_fleet(directory, relay_flags=None):
    """With `relay_flags`, a relay stands behind the router."""
    objects, others = (rendered(has_a_relay=relay_flags is not None) for _ in range(2))
    workers, servers, relay = directory / "workers.json", [], None
    with contextlib.ExitStack() as stack:
        for each in (objects, others):
            [template] = pod_templates(each)
            server = ScriptedContainer(directory, template, shift=0, script={"step_time": 0.02})
            servers.append(stack.enter_context(server))
            copy_tokenizer(distilgpt2(), server.model)
        for server in servers:
            server.wait_ready().wait_weights_id()
        if relay_flags is None:
            list_workers(workers, servers)
        else:
            relay = Relay(directory, servers, *relay_flags, file=workers)
            stack.enter_context(relay).wait_ready(replicas=2)
        router = stack.enter_context(_router(directory, objects, workers)).wait_ready()
        scrapes = _scrapes(objects, servers, router, relay)
        prometheus = stack.enter_context(running_prometheus(directory, objects, scrapes=scrapes))
        wait_until(lambda: len(prometheus.query("up offset 3s == 1")) == len(scrapes) + 1, 60)
        yield SimpleNamespace(
            servers=servers,
            router=router,
            relay=relay,
            prometheus=prometheus,
            workers=workers,
            counts=[],
        )


def _router(directory, objects, workers):
    tuning = ("--policy", "--health-f", "--worker-", "--cb-")
    flags = [w for w in container_of(router_template(objects))["args"] if w.startswith(tuning)]
    flags += ["--discovery-provider=file", f"--discovery-file={workers}"]
    return Router(directory, None, *flags, "--discovery-check-interval-secs=1")


def _scrapes(objects, servers, router, relay):
    monitors = (one(objects, "PodMonitor"), one(objects, "PodMonitor", ROUTER))
    endpoints = [each for monitor in monitors for each in monitor["spec"]["podMetricsEndpoints"]]
    targets = [dict(zip("ab", servers, strict=True)), {"r": router}]
    targets += [{"s": relay}] if relay else []
    return [
        scrape_of(endpoint, {pod: _host_of(each.metrics_url) for pod, each in pods.items()})
        for endpoint, pods in zip(endpoints, targets, strict=True)
    ]


def _host_of(url):
    return urllib.parse.urlsplit(url).netloc


def recorded(fleet, name):
    found = fleet.prometheus.query(f"sum_over_time(job:smg_servicer_client_{name}:count[1h])")
    return float(found[0]["value"][1]) if found else 0


def symptoms(fleet):
    return {name for name in fleet.prometheus.firing() if name.startswith(SYMPTOMS)}


def lines_of(fleet):
    logs = [each.log for each in (*fleet.servers, fleet.relay) if each]
    return [line for log in logs for line in request_lines(log)]


@contextlib.contextmanager
def under_load(fleet, replicas=2, is_logged=True, patience=PATIENCE, **options):
    """Afterwards, checks the rule and the log against what the clients saw."""

    def healthy():
        return sum(worker["is_healthy"] for worker in fleet.router.get("/workers")["workers"])

    wait_until(lambda: healthy() == replicas, 30)
    failures, requests = recorded(fleet, "failures"), recorded(fleet, "requests")
    with Load(fleet.router, patience, **options) as load:
        wait_until(lambda: load.ids("ok"))
        yield load
    asked = sum(map(len, load.endings.values()))
    wait_until(lambda: recorded(fleet, "requests") >= requests + asked)
    # The replicas' counts come by scrapes of their own.
    holds_for(lambda: recorded(fleet, "requests") == requests + asked, 2.5)
    fleet.counts.append((recorded(fleet, "failures") - failures, len(load.ids(*FAILURES))))
    print({ending: len(ids) for ending, ids in load.endings.items()}, fleet.counts[-1])
    assert fleet.counts[-1][0] == pytest.approx(fleet.counts[-1][1], rel=0.05)

    lines = lines_of(fleet)
    assert not is_logged or set(load.ids(*REACHED_US)) <= {line["router_id"] for line in lines}
    routers_log = fleet.router.log_path.read_text()
    assert [line for line in lines if line["router_id"] not in routers_log] == []


def freeze_the_last_replica(fleet):
    """Until its symptoms page. Returns how many callers gave up."""
    # Only a stream that has begun stays on a stalled replica. None may be at its last token.
    server, kinds = fleet.servers[1], [("", {"max_tokens": 1}), *[("", {})] * 29]
    with under_load(fleet, replicas=1, kinds=kinds) as load, contextlib.ExitStack() as freeze:
        wait_until(lambda: server.status().requests_in_flight >= 28)
        freeze.enter_context(server.frozen("scheduler"))
        thaw_at = time.monotonic() + FREEZE
        expected = {"SmgServicerNoReadyReplica", "SmgServicerAvailabilityBurnFast"}
        wait_until(lambda: symptoms(fleet) == expected and time.monotonic() > thaw_at, 2 * FREEZE)
        assert "SmgServicerRankStalled" in fleet.prometheus.firing()
    return len(load.ids("gave up"))
