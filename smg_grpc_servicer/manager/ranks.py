"""Gathers evidence on every rank, and sends the probes that are due."""

import itertools
import logging
import re

from smg_grpc_servicer.health.tracker import RankTracker
from smg_grpc_servicer.ipc.work import PROBE_PREFIX, Finish
from smg_grpc_servicer.manager.engine import Engine

logger = logging.getLogger(__name__)

_PROBE_ID = re.compile(rf"{PROBE_PREFIX}_(?P<rank>\d+)_\w+")


class Ranks:
    def __init__(self, engine: Engine, count: int, stall_timeout: float, now: float) -> None:
        self._engine = engine
        self.trackers = [RankTracker(rank, stall_timeout, now) for rank in range(count)]
        self._probe_numbers = itertools.count()
        self.sends_probes = True
        # While the weights are known to be bad. The rank is not hung, and can take better ones.
        self.forgives_nan = False

    @property
    def has_probes_out(self) -> bool:
        return any(tracker.evidence.probe_sent_at is not None for tracker in self.trackers)

    def allow_pause(self, is_allowed: bool) -> None:
        for tracker in self.trackers:
            tracker.may_pause = is_allowed

    def tracker(self, dp_rank: int | None) -> RankTracker | None:
        """None where the output names no rank and there are several."""
        if len(self.trackers) == 1:
            return self.trackers[0]
        return None if dp_rank is None or dp_rank >= len(self.trackers) else self.trackers[dp_rank]

    def step(self, now: float) -> None:
        self.read_loads(now)
        for rank, tracker in enumerate(self.trackers):
            if self.sends_probes and tracker.probe_is_due(now):
                probe_id = f"{PROBE_PREFIX}_{rank:04d}_{next(self._probe_numbers):016x}"
                tracker.probe_sent(now)
                self._engine.probe(probe_id, rank)

    def read_loads(self, now: float) -> None:
        for tracker, load in zip(self.trackers, self._engine.read_loads(), strict=False):
            evidence, was_missing = tracker.evidence, tracker.evidence.load_is_missing
            tracker.saw_load(load, now)
            if evidence.load_is_missing and not was_missing:
                logger.error(
                    "the load samples of rank %d cannot be read: GetLoads leaves it out, and "
                    "only its output counts as progress",
                    evidence.dp_rank,
                )

    def on_health_signal(self, rid: str | None, echo: str | None, now: float) -> None:
        if tracker := self._sender_of(rid or echo or ""):
            tracker.saw_health_signal(now, request_backed=bool(rid))
            if rid:
                tracker.probe_finished(now)
            else:
                tracker.probe_acknowledged(now)

    def on_probe_finished(self, probe_id: str, finish: Finish, now: float) -> None:
        if finish.reason != "abort" or (self.forgives_nan and finish.fault == "nan"):
            self.on_health_signal(probe_id, None, now)
        elif tracker := self._sender_of(probe_id):
            tracker.probe_finished(now, finish.message or "aborted")
            if finish.fault == "nan":
                tracker.saw_nan(now, in_probe=True)

    def _sender_of(self, probe_id: str) -> RankTracker | None:
        """An answer counts however late it comes, so the id alone has to name the rank."""
        named = _PROBE_ID.fullmatch(probe_id)
        return self.tracker(int(named["rank"])) if named else None
