"""The server's phase."""

from typing import Literal

Phase = Literal["loading", "warming", "serving", "draining", "failed"]

_NEXT: dict[Phase, tuple[Phase, ...]] = {
    "loading": ("warming", "draining", "failed"),
    "warming": ("serving", "draining", "failed"),
    "serving": ("draining", "failed"),
    "draining": (),
    "failed": (),
}


class Lifecycle:
    def __init__(self, now: float) -> None:
        self.phase: Phase = "loading"
        self.since = now
        self.has_served = False
        # The first cause. It is kept when a draining server fails, whose phase stays.
        self.failure = ""

    def enter(self, phase: Phase, now: float) -> bool:
        """Move on if the table allows it, and say whether it did."""
        if phase not in _NEXT[self.phase]:
            return False
        self.phase, self.since = phase, now
        self.has_served |= phase == "serving"
        return True

    def fail(self, cause: str, now: float) -> None:
        self.failure = self.failure or cause
        self.enter("failed", now)
