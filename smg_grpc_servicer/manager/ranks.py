"""Gathers evidence on every rank, and keeps at most one probe out to each."""

import itertools
import re

from smg_grpc_servicer.health.tracker import RankTracker
from smg_grpc_servicer.ipc.work import Finish
from smg_grpc_servicer.manager.engine import PROBE_PREFIX, Engine

_PROBE_ID = re.compile(rf"{PROBE_PREFIX}_(?P<rank>\d+)_\w+")


class Ranks:
    def __init__(self, engine: Engine, count: int, stall_timeout: float, now: float) -> None:
        self._engine = engine
        self.trackers = [RankTracker(rank, stall_timeout, now) for rank in range(count)]
        self._probe_numbers = itertools.count()
        self._probes_out: dict[str, RankTracker] = {}

    def tracker(self, dp_rank: int | None) -> RankTracker | None:
        """None where the output names no rank and there are several."""
        if len(self.trackers) == 1:
            return self.trackers[0]
        return None if dp_rank is None or dp_rank >= len(self.trackers) else self.trackers[dp_rank]

    def step(self, now: float) -> None:
        for tracker, load in zip(self.trackers, self._engine.read_loads(), strict=False):
            tracker.saw_load(load, now)
            if tracker.probe_is_due(now):
                rank = tracker.evidence.dp_rank
                probe_id = f"{PROBE_PREFIX}_{rank:04d}_{next(self._probe_numbers):016x}"
                self._probes_out[probe_id] = tracker
                tracker.probe_sent(now)
                self._engine.probe(probe_id, rank)

    def on_health_signal(self, rid: str | None, echo: str | None, now: float) -> None:
        probe_id = rid or echo or ""
        if tracker := self._sender_of(probe_id):
            tracker.saw_health_signal(now, request_backed=bool(rid))
        if tracker := self._probes_out.pop(probe_id, None):
            if rid:
                tracker.probe_finished(now)
            else:
                tracker.probe_acknowledged(now)

    def on_probe_finished(self, probe_id: str, finish: Finish, now: float) -> None:
        if finish.reason != "abort":
            self.on_health_signal(probe_id, None, now)
        elif tracker := self._probes_out.pop(probe_id, None):
            tracker.probe_finished(now, finish.message or "aborted")

    def _sender_of(self, probe_id: str) -> RankTracker | None:
        named = _PROBE_ID.fullmatch(probe_id)
        return self.tracker(int(named["rank"]) if named else None)
