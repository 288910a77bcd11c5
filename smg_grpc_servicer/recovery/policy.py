"""Every decision of a recovery. No I/O here, and the caller supplies the monotonic time.

A request that ends the engine does so again at the same token. So a failure is a strike against
each request in flight, and a request that later gets well past that token is cleared. Suspects are
run apart until they are past it, and one that ends the engine while it runs apart is to blame.
"""

import math
from collections import deque
from typing import Literal, NamedTuple

_AN_HOUR = 3600.0
QUARANTINE_SECONDS = _AN_HOUR
_LEAST_TIME_FOR_A_RESTART = 120.0
# Steps whose tokens may have been made, and not yet have reached a worker.
_TOKENS_UNDER_WAY = 8

Fate = Literal["hold", "release", "blame"]


class RestartBudget:
    def __init__(self, per_hour: int) -> None:
        self._per_hour = per_hour
        self._spent_at: deque[float] = deque(maxlen=per_hour)

    def left(self, now: float) -> int:
        return self._per_hour - sum(now - then < _AN_HOUR for then in self._spent_at)

    def spend(self, now: float) -> bool:
        if not self.left(now):
            return False
        self._spent_at.append(now)
        return True


def time_for_a_restart(by_flag: float | None, first_start: float) -> float:
    return by_flag or max(_LEAST_TIME_FOR_A_RESTART, 2 * first_start)


class Quarantine:
    def __init__(self) -> None:
        self._until: dict[bytes, float] = {}

    def add(self, fingerprint: bytes, now: float) -> None:
        self._until = {each: self._until[each] for each in self.current(now)}
        self._until[fingerprint] = now + QUARANTINE_SECONDS

    def current(self, now: float) -> list[bytes]:
        return [fingerprint for fingerprint, until in self._until.items() if now < until]


class Suspicion(NamedTuple):
    """Against one request. `tokens` below are those of its slowest unfinished sample."""

    strikes: int = 0
    # The rest is about the last strike.
    was_in_batch: bool = False
    # A kill from outside is seldom a request's doing, though running out of memory can be.
    was_killed: bool = False
    cleared_at: float = math.inf

    def after_failure(
        self, tokens: int, furthest: int, *, in_batch: bool, killed: bool
    ) -> "Suspicion":
        """`furthest` is the most tokens that the scheduler can have sent or held back."""
        strikes = 1 if tokens >= self.cleared_at else self.strikes + 1
        return Suspicion(strikes, in_batch, killed, furthest + _TOKENS_UNDER_WAY)

    def stands(self, tokens: int) -> bool:
        return tokens < self.cleared_at and (self.was_in_batch or self.strikes > 1)

    def calls_for_a_trial(self, tokens: int) -> bool:
        """Trials keep everyone waiting, so one sign against a request is not enough."""
        signs = (self.was_in_batch, not self.was_killed, self.strikes > 1)
        return self.stands(tokens) and sum(signs) >= 2


def fate(
    suspicion: Suspicion, tokens: int, *, on_trial: bool, has_sent: bool, releases_unsent: bool
) -> Fate:
    """For a request that could go on, once `suspicion` has the failure in it."""
    if on_trial and suspicion.strikes >= (3 if suspicion.was_killed else 2):
        return "blame"
    # The router would carry a suspect to every other replica.
    is_released = releases_unsent and not has_sent and not suspicion.stands(tokens)
    return "release" if is_released else "hold"


def release_at(state: str, *, on_stall: bool) -> Literal["all", "unsent"] | None:
    """Which requests a server gives up while its engine is in this state."""
    if state == "hung":
        return "all"
    return "unsent" if state == "stalled" and on_stall else None
