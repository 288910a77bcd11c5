"""An on-call drill: faults under load through the real router, as the chart's rules show them.

The tests share two replicas, and use them up in order. Times are a fifth of the chart's defaults.
"""

import contextlib
import json
import os
import signal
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
from tests.support.router import Router
from tests.support.waiting import holds_for, wait_until

STALL, PATIENCE, FREEZE = 2, 4, 11
SYMPTOMS = ("SmgServicerNo", "SmgServicerAvailability", "SmgServicerLatency")


def rendered():
    monitoring = {"podMonitor": {"enabled": True}, "intervalSeconds": 1}
    monitoring["alerts"] = {"enabled": True, "outageSeconds": 3, "stalledSeconds": 1}
    return render(
        **loopback_values(),
        replicas=2,
        router={"enabled": True, "policy": "round_robin"},
        health={"stallTimeoutSeconds": STALL},
        probes={"readiness": {"periodSeconds": 1, "successThreshold": 7}},
        drain={"delaySeconds": 0, "timeoutSeconds": 0},
        monitoring=monitoring,
    )


def list_workers(path, servers):
    workers = [{"url": f"grpc://{server.address}"} for server in servers]
    path.with_suffix(".new").write_text(json.dumps({"version": 1, "workers": workers}))
    path.with_suffix(".new").replace(path)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    directory, objects, servers = tmp_path_factory.mktemp("drill"), rendered(), []
    workers = directory / "workers.json"
    with contextlib.ExitStack() as stack:
        for each in (objects, rendered()):
            server = ScriptedContainer(directory, *pod_templates(each), script={"step_time": 0.02})
            servers.append(stack.enter_context(server))
            copy_tokenizer(distilgpt2(), server.model)
        list_workers(workers, [server.wait_ready() for server in servers])
        tuning = ("--policy", "--health-f", "--worker-", "--cb-")
        flags = [w for w in container_of(router_template(objects))["args"] if w.startswith(tuning)]
        flags += ["--discovery-provider=file", f"--discovery-file={workers}"]
        router = Router(directory, None, *flags, "--discovery-check-interval-secs=1")
        stack.enter_context(router).wait_ready()
        scrapes = [
            scrape_of(
                one(objects, "PodMonitor", *part)["spec"]["podMetricsEndpoints"][0],
                {pod: urllib.parse.urlsplit(each.metrics_url).netloc for pod, each in pods},
            )
            for part, pods in (((), zip("ab", servers, strict=True)), ((ROUTER,), [("r", router)]))
        ]
        prometheus = stack.enter_context(running_prometheus(directory, objects, scrapes=scrapes))
        wait_until(lambda: len(prometheus.query("up offset 3s == 1")) == 3, 60)
        yield SimpleNamespace(
            servers=servers, router=router, prometheus=prometheus, workers=workers, counts=[]
        )


def recorded(fleet, name):
    found = fleet.prometheus.query(f"sum_over_time(job:smg_servicer_client_{name}:count[1h])")
    return float(found[0]["value"][1]) if found else 0


def symptoms(fleet):
    return {name for name in fleet.prometheus.firing() if name.startswith(SYMPTOMS)}


@contextlib.contextmanager
def under_load(fleet, replicas=2, is_logged=True, **options):
    """Afterwards, checks the rule and the log against what the clients saw."""

    def healthy():
        return sum(worker["is_healthy"] for worker in fleet.router.get("/workers")["workers"])

    wait_until(lambda: healthy() == replicas, 30)
    failures, requests = recorded(fleet, "failures"), recorded(fleet, "requests")
    with Load(fleet.router, PATIENCE, **options) as load:
        wait_until(lambda: load.ids("ok"))
        yield load
    asked = sum(map(len, load.endings.values()))
    wait_until(lambda: recorded(fleet, "requests") >= requests + asked)
    # The replicas' counts come by scrapes of their own.
    holds_for(lambda: recorded(fleet, "requests") == requests + asked, 2.5)
    fleet.counts.append((recorded(fleet, "failures") - failures, len(load.ids(*FAILURES))))
    print({ending: len(ids) for ending, ids in load.endings.items()}, fleet.counts[-1])
    assert fleet.counts[-1][0] == pytest.approx(fleet.counts[-1][1], rel=0.05)

    lines = [line for server in fleet.servers for line in request_lines(server.log)]
    assert not is_logged or set(load.ids(*REACHED_US)) <= {line["router_id"] for line in lines}
    routers_log = fleet.router.log_path.read_text()
    assert [line for line in lines if line["router_id"] not in routers_log] == []


def test_cancels_and_bad_requests_are_no_failures_and_fire_nothing(fleet):
    with under_load(fleet) as load:
        wait_until(lambda: len(load.ids("cancelled")) > 5 < len(load.ids("mistake")))
    with under_load(fleet, kinds=[("", {"max_tokens": 2}), ("mistake", {"model": "typo"})]):
        pass
    assert fleet.counts == [(0, 0)] * 2
    assert sum(each.metric("requests_total", outcome="cancelled") for each in fleet.servers) > 5
    assert fleet.prometheus.firing() == {}
    assert [request_lines(server.log) for server in fleet.servers] == [[], []]


def test_a_schedulers_crash_costs_no_request(fleet):
    with under_load(fleet):
        fleet.servers[0].wait_standby().kill()
        fleet.servers[0].wait_ready(30)
    assert (fleet.counts[-1], symptoms(fleet)) == ((0, 0), set())
    assert fleet.servers[0].metric("requests_resumed_total") > 0


def test_a_killed_workers_cut_streams_count_and_the_routers_retries_do_not(fleet):
    retries = fleet.router.metric("smg_worker_retries_total")
    kinds = [("", {}), ("", {"stream": False, "max_tokens": 55}), ("", {"max_tokens": 40})]
    with under_load(fleet, kinds=kinds) as load:
        os.kill(fleet.servers[0].pids("worker")[0], signal.SIGKILL)
        wait_until(lambda: fleet.router.metric("smg_worker_retries_total") > retries)
        fleet.servers[0].wait_ready(30)
    assert load.ids("cut")
    assert "SmgServicerWorkerRestarts" in fleet.prometheus.firing()


def test_a_drains_deadline_is_counted_though_the_server_exits(fleet):
    leaving = fleet.servers[0]
    before = leaving.metric("requests_total", outcome="failed")
    with under_load(fleet) as load:
        leaving.process.terminate()
        # The last scrape has to be Prometheus's.
        assert leaving.process.wait(20) == 0
        list_workers(fleet.workers, fleet.servers[1:])
    failed = 'max_over_time(smg_servicer_requests_total{pod="a", outcome="failed"}[1h])'
    assert float(fleet.prometheus.query(failed)[0]["value"][1]) - before >= len(load.ids("cut")) > 0


def test_a_freeze_pages_for_its_callers_who_gave_up(fleet):
    # Only a stream that has begun stays on a stalled replica. None may be at its last token.
    server, kinds = fleet.servers[1], [("", {"max_tokens": 1}), *[("", {})] * 29]
    with under_load(fleet, replicas=1, kinds=kinds) as load, contextlib.ExitStack() as freeze:
        wait_until(lambda: server.status().requests_in_flight >= 28)
        freeze.enter_context(server.frozen("scheduler"))
        thaw_at = time.monotonic() + FREEZE
        expected = {"SmgServicerNoReadyReplica", "SmgServicerAvailabilityBurnFast"}
        wait_until(lambda: symptoms(fleet) == expected and time.monotonic() > thaw_at, 2 * FREEZE)
        assert "SmgServicerRankStalled" in fleet.prometheus.firing()
    assert server.metric("requests_total", outcome="abandoned") == len(load.ids("gave up")) >= 20


def test_no_replica_and_then_no_router_page(fleet):
    # Nobody is left to name the streams of a replica that is killed whole.
    with under_load(fleet, replicas=1, is_logged=False, kinds=[("", {})]):
        list_workers(fleet.workers, [])
        fleet.servers[1].kill_whole()
        wait_until(lambda: "SmgServicerNoReadyReplica" in symptoms(fleet))
        wait_until(lambda: fleet.router.metric("smg_http_responses_total", '"404"') > 150)
    assert "SmgServicerNoRouter" not in symptoms(fleet)
    fleet.router.process.kill()
    wait_until(lambda: "SmgServicerNoRouter" in symptoms(fleet))
