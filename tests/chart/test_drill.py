"""An on-call drill: faults under load through the real router, as the chart's rules show them.

The tests share two replicas, and use them up in order.
"""

import os
import signal

import pytest

from tests.chart.drill import (
    freeze_the_last_replica,
    lines_of,
    list_workers,
    running_fleet,
    symptoms,
    under_load,
)
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with running_fleet(tmp_path_factory.mktemp("drill")) as fleet:
        yield fleet


def test_cancels_and_bad_requests_are_no_failures_and_fire_nothing(fleet):
    with under_load(fleet) as load:
        wait_until(lambda: len(load.ids("cancelled")) > 5 < len(load.ids("mistake")))
    with under_load(fleet, kinds=[("", {"max_tokens": 2}), ("mistake", {"model": "typo"})]):
        pass
    assert fleet.counts == [(0, 0)] * 2
    assert sum(each.metric("requests_total", outcome="cancelled") for each in fleet.servers) > 5
    assert fleet.prometheus.firing() == {}
    assert lines_of(fleet) == []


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
    gave_up = freeze_the_last_replica(fleet)
    assert fleet.servers[1].metric("requests_total", outcome="abandoned") == gave_up >= 20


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
