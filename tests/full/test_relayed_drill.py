"""The on-call drill with a relay, which changes both what clients get and who counts it.

The tests share two replicas, and use them up in order.
"""

import pytest

from tests.chart.drill import (
    PATIENCE,
    freeze_the_last_replica,
    lines_of,
    running_fleet,
    symptoms,
    under_load,
)
from tests.support.waiting import wait_until

MOVE_TIMEOUT = 2 * PATIENCE


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with running_fleet(tmp_path_factory.mktemp("drill"), ("--move-timeout", MOVE_TIMEOUT)) as fleet:
        yield fleet


def test_cancels_and_bad_requests_are_no_failures_and_fire_nothing(fleet):
    with under_load(fleet) as load:
        wait_until(lambda: len(load.ids("cancelled")) > 5 < len(load.ids("mistake")))
    assert (fleet.counts, fleet.prometheus.firing(), lines_of(fleet)) == ([(0, 0)], {}, [])


def test_a_schedulers_crash_costs_no_request(fleet):
    with under_load(fleet):
        fleet.servers[0].kill()
        fleet.servers[0].wait_ready(30)
    assert (fleet.counts[-1], symptoms(fleet)) == ((0, 0), set())


def test_a_replica_that_is_killed_whole_costs_no_request(fleet):
    with under_load(fleet):
        wait_until(lambda: fleet.servers[0].status().requests_in_flight >= 5, 30)
        fleet.servers[0].kill_whole()
        wait_until(lambda: fleet.relay.metric("streams_moved_total", cause="lost"))
    assert (fleet.counts[-1], symptoms(fleet)) == ((0, 0), set())
    assert [name for name in fleet.prometheus.firing() if "Relay" in name] == []


def test_a_freeze_pages_for_its_callers_who_gave_up(fleet):
    gave_up = freeze_the_last_replica(fleet)
    assert fleet.relay.metric("streams_abandoned_total") == gave_up >= 20


def test_the_streams_of_a_killed_carrier_count_and_page(fleet):
    # Nobody is left who knows their ids.
    with under_load(fleet, replicas=1, is_logged=False, kinds=[("", {})]) as load:
        for carrier in fleet.relay.family()[1:]:
            carrier.kill()
        wait_until(lambda: "SmgServicerRelayRestarts" in fleet.prometheus.firing())
    assert load.ids("cut")


def test_streams_that_find_no_sibling_are_counted_and_named_and_page(fleet):
    with under_load(fleet, replicas=1, patience=3 * MOVE_TIMEOUT, kinds=[("", {})]) as load:
        fleet.servers[1].kill_whole()
        wait_until(lambda: "SmgServicerRelayStreamsLost" in fleet.prometheus.firing(), 30)
    assert fleet.relay.metric("streams_lost_total", cause="no_sibling") >= len(load.ids("cut")) > 0
    assert "SmgServicerNoReadyReplica" in symptoms(fleet)
