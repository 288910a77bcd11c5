"""Notices that this process did not run for a while, as when its whole container is frozen.

The monotonic clock goes on meanwhile, and the time must not be held against anyone else.
"""


class GapDetector:
    def __init__(self, tick: float, stall_timeout: float, now: float) -> None:
        self._tick = tick
        # Shorter gaps are ordinary scheduling delays, and too short to change a verdict.
        self._shortest = tick + stall_timeout / 4
        self._ticked_at = now

    def gap_before(self, now: float) -> float:
        """The seconds missed since the last tick."""
        elapsed = now - self._ticked_at
        return elapsed - self._tick if elapsed > self._shortest else 0.0

    def tick(self, now: float) -> float:
        gap = self.gap_before(now)
        self._ticked_at = now
        return gap
