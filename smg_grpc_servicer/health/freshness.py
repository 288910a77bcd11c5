"""For how long a port may go on giving the supervisor's last verdicts."""

import math

from smg_grpc_servicer.health.gaps import GapDetector
from smg_grpc_servicer.health.verdicts import Verdict


class Freshness:
    def __init__(self, stale_after: float, now: float) -> None:
        self._stale_after = stale_after
        # Seconds between two calls of `has_expired`, at the most.
        self.look_every = min(1.0, stale_after / 4)
        self._gaps = GapDetector(self.look_every, stale_after, now)
        self._decided_at = math.inf
        self._resumed_at = -math.inf

    def renewed(self, decided_at: float) -> None:
        self._decided_at = decided_at

    def has_expired(self, now: float) -> bool:
        # After a gap in our own running the supervisor gets the whole time again: it may
        # have had one too, or its newer verdicts may lie unread.
        if self._gaps.tick(now):
            self._resumed_at = now
        return now - max(self._decided_at, self._resumed_at) > self._stale_after

    def once_expired(self, service: str) -> Verdict | None:
        """None for a verdict that stands. That warm-up has finished once stays true."""
        reason = f"the supervisor has been silent for over {self._stale_after:g} s"
        return None if service == "startup" else Verdict(False, reason)
