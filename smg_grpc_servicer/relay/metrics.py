"""The relay's Prometheus series."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from smg_grpc_servicer.relay.carriers import Carriers
from smg_grpc_servicer.relay.messages import (
    Condition,
    Counts,
    LossCause,
    MoveCause,
    RelaySettings,
    Route,
)

_PREFIX = "smg_servicer_relay_"


class Totals:
    def __init__(self) -> None:
        # A rate misses the first increment of a series that did not exist before it.
        moves = (cause for kind in get_args(MoveCause) for cause in get_args(kind))
        self.moved = Counter(dict.fromkeys(moves, 0))
        self.lost = Counter(dict.fromkeys(get_args(LossCause), 0))
        self.unprotected = self.abandoned = 0
        self.since = time.time()

    def add(self, counts: Counts) -> None:
        self.moved.update(counts.moved)
        self.lost.update(counts.lost)
        self.unprotected += counts.unprotected
        self.abandoned += counts.abandoned


def relay_metrics(
    settings: RelaySettings, totals: Totals, carriers: Carriers, replicas: dict[Route, Condition]
) -> Iterator[Metric]:
    for name, meaning, by_cause in (
        ("streams_moved", "Streams that went on after they had left a replica.", totals.moved),
        ("streams_lost", "Streams that had to leave a replica, and ended.", totals.lost),
    ):
        causes = CounterMetricFamily(_PREFIX + name, meaning, labels=["cause"])
        for cause, count in by_cause.items():
            causes.add_metric([cause], count)
        yield causes
    for name, meaning, count in (
        ("streams_unprotected", "Streams past --max-kept-mib.", totals.unprotected),
        ("streams_abandoned", "Their callers left while they stood still.", totals.abandoned),
        ("carrier_restarts", "Carriers that ended, with their streams.", carriers.restarts),
    ):
        yield CounterMetricFamily(_PREFIX + name, meaning, count)
    reports = carriers.reports
    for name, meaning, value in (
        ("streams", "Open Generate calls.", sum(each.streams for each in reports)),
        ("streams_waiting", "Those that need a replica.", sum(each.waiting for each in reports)),
        ("kept_bytes", "Kept for moves.", sum(each.kept_bytes for each in reports)),
        ("kept_limit_bytes", "The --max-kept-mib.", settings.max_kept_mib << 20),
        ("start_time_seconds", "Unix time at which the relay started.", totals.since),
    ):
        yield GaugeMetricFamily(_PREFIX + name, meaning, value)
    labels = ["address", "port", "state"]
    states = GaugeMetricFamily(_PREFIX + "replica_state", "1 for each one's state.", labels=labels)
    for route, condition in replicas.items():
        for state in get_args(Condition):
            states.add_metric([route.address, str(route.port), state], state == condition)
    yield states
