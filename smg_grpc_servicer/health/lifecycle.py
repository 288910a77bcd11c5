"""The server's phase."""

from typing import Literal

Phase = Literal["loading", "warming", "serving", "recovering", "draining", "failed"]

_NEXT: dict[Phase, tuple[Phase, ...]] = {
    "loading": ("warming", "draining", "failed"),
    "warming": ("serving", "draining", "failed"),
    "serving": ("recovering", "draining", "failed"),
    "recovering": ("serving", "draining", "failed"),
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
        # Why the engine is being replaced. This too goes on in a draining server.
        self.outage = ""
        self.engine_is_warm = False
        # Why an operator's calls keep the server unready. It stays live.
        self.set_aside: list[str] = []

    def enter(self, phase: Phase, now: float) -> bool:
        """Move on if the table allows it, and say whether it did."""
        if phase not in _NEXT[self.phase]:
            return False
        self.phase, self.since = phase, now
        if phase == "serving":
            self.has_served = self.engine_is_warm = True
        return True

    def lose_engine(self, cause: str, now: float) -> None:
        self.outage, self.engine_is_warm = cause, False
        self.enter("recovering", now)

    def end_outage(self, now: float) -> None:
        self.outage = ""
        self.enter("serving", now)

    def fail(self, cause: str, now: float) -> None:
        self.failure = self.failure or cause
        self.enter("failed", now)
