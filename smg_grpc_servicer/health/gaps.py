"""Notices that this process did not run for a while, as when its whole container is paused.

The monotonic clock goes on meanwhile, and the time must not be held against anyone else.
"""


class PauseDetector:
    def __init__(self, tick: float, stall_timeout: float, now: float) -> None:
        self._tick = tick
        # Shorter gaps are ordinary scheduling delays, and too short to change a verdict.
        self._shortest = tick + stall_timeout / 4
        self._ticked_at = now

    def pause_before(self, now: float) -> float:
        """The seconds missed since the last tick."""
        gap = now - self._ticked_at
        return gap - self._tick if gap > self._shortest else 0.0

    def tick(self, now: float) -> float:
        pause = self.pause_before(now)
        self._ticked_at = now
        return pause
