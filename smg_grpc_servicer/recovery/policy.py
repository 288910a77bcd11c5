"""Every decision of a recovery. No I/O here, and the caller supplies the monotonic time.

A request that ends the engine does so again at the same token. So a failure nominates the requests
that the engine had in hand, and the next engine replays each one's last steps alone. One that ends
the engine there is convicted, if that engine has just run a blank: a request of our own, as large.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from smg_grpc_servicer.ipc.batch_record import InHand

_AN_HOUR = 3600.0
QUARANTINE_SECONDS = _AN_HOUR
# Tokens that may have been under way, beyond the position that was noted.
_TOKENS_UNDER_WAY = 8
# The last token that was made, and the two that the steps in flight were making.
REPLAYED_TOKENS = 3
# A blank vouches for this many of the suspects after it, if they have at least half its length.
_SUSPECTS_FOR_A_BLANK = 8


class RestartBudget:
    def __init__(self, per_hour: int) -> None:
        self._per_hour = per_hour
        # By the run that ended.
        self._spent_at: dict[int, float] = {}
        self._excused: set[int] = set()

    def left(self, now: float) -> int:
        return max(0, self._per_hour - len(self._recent(now)))

    def can_spend(self, now: float) -> bool:
        return len(self._recent(now).keys() - self._excused) < self._per_hour

    def spend(self, run: int, now: float) -> None:
        self._spent_at = self._recent(now) | {run: now}

    def excuse(self, runs: Collection[int]) -> None:
        """They have led to a conviction, and keep no further restart from being made."""
        self._excused.update(runs)

    def give_back(self) -> int:
        """The server serves again. Returns how many that were."""
        given = [self._spent_at.pop(run) for run in self._excused if run in self._spent_at]
        self._excused.clear()
        return len(given)

    def _recent(self, now: float) -> dict[int, float]:
        return {run: then for run, then in self._spent_at.items() if now - then < _AN_HOUR}


class Quarantine:
    def __init__(self) -> None:
        self._until: dict[bytes, float] = {}

    def add(self, fingerprint: bytes, now: float) -> None:
        self._until = {each: self._until[each] for each in self.current(now)}
        self._until[fingerprint] = now + QUARANTINE_SECONDS

    def current(self, now: float) -> list[bytes]:
        return [fingerprint for fingerprint, until in self._until.items() if now < until]


class Suspicion(NamedTuple):
    """Against one request. A position counts the tokens of its furthest unfinished sample."""

    # The runs that have failed with it in flight, since it last got anywhere.
    runs: tuple[int, ...] = ()
    position: int = 0
    # By sample, what the failed engine had in hand.
    in_hand: Mapping[int, InHand] = {}
    # Kills that found it alone on trial.
    lone_kills: int = 0
    is_tried: bool = False

    def after_failure(
        self, run: int, tokens: int, in_hand: Mapping[int, InHand], explained_runs: Collection[int]
    ) -> "Suspicion":
        """`tokens` is the position that its worker knows of."""
        position = max([tokens, *(each.position for each in in_hand.values())])
        earlier = self if position <= self.position + _TOKENS_UNDER_WAY else Suspicion()
        runs = (*(each for each in earlier.runs if each not in explained_runs), run)
        return Suspicion(runs, position, in_hand, earlier.lone_kills)

    def after_failed_trial(self, run: int, *, is_lone_kill: bool) -> "Suspicion":
        kills = self.lone_kills + is_lone_kill
        return self._replace(runs=(*self.runs, run), lone_kills=kills, is_tried=False)

    def stands(self, tokens: int) -> bool:
        """A request that was in no batch is a suspect once it has been stuck at two failures."""
        is_nominated = bool(self.in_hand) or len(self.runs) > 1
        return is_nominated and tokens <= self.position + _TOKENS_UNDER_WAY

    def is_convicted_by(self, *, killed: bool) -> bool:
        """Alone on trial. A kill is seldom a request's doing, though a want of memory can be."""
        return not killed or self.lone_kills > 0


def tokens_to_replay(known: Sequence[int], in_hand: InHand | None) -> list[int]:
    """All but the last that the failed engine had made, so that a decode step takes that one in."""
    if in_hand is None or in_hand.position <= len(known):
        return list(known[:-1])
    # A row that was on its way is lost. Any token keeps the place of those in it.
    lost = [0] * (in_hand.sent - len(known))
    return [*known[: in_hand.sent], *lost, *in_hand.unsent][:-1]


class Size(NamedTuple):
    """Where a replay runs, how many samples it has, and the tokens of its longest."""

    dp_rank: int | None
    samples: int
    tokens: int

    def vouches_for(self, replay: "Size", replays_since: int) -> bool:
        is_alike = self[:2] == replay[:2] and self.tokens / 2 <= replay.tokens <= self.tokens
        return is_alike and replays_since < _SUSPECTS_FOR_A_BLANK


def release_at(state: str, *, on_stall: bool) -> Literal["all", "unsent"] | None:
    """Which requests a server gives up while its engine is in this state."""
    if state == "hung":
        return "all"
    return "unsent" if state == "stalled" and on_stall else None
