"""Turns the verdicts of each moment into what outlasts them: events, and counts of stalls."""

from collections import Counter, defaultdict

from smg_grpc_servicer.health.evidence import RankEvidence
from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.health.verdicts import RankVerdict
from smg_grpc_servicer.supervisor.history import Event, History

_STUCK = ("stalled", "hung")


class Episodes:
    def __init__(self, history: History) -> None:
        self._history = history
        self._phase: Event | None = None
        self._ranks: dict[int, Event] = {}
        # For each rank that is stuck, when we last looked.
        self._stuck_at: dict[int, float] = {}
        self.stalls: Counter[int] = Counter()
        self.stalled_seconds: defaultdict[int, float] = defaultdict(float)

    def observe(
        self,
        lifecycle: Lifecycle,
        evidence: list[RankEvidence],
        verdicts: list[RankVerdict],
        now: float,
    ) -> None:
        for rank, verdict in zip(evidence, verdicts, strict=True):
            self._count(verdict, now)
            self._follow_rank(rank, verdict, now)
        if self._phase is None or self._phase.summary != lifecycle.phase:
            if self._phase is not None:
                self._phase.ended_at = lifecycle.since
            self._phase = self._history.begin("phase", lifecycle.phase, "", lifecycle.since)
        outage = lifecycle.run.outage
        self._phase.reason = lifecycle.failure or (outage.cause if outage else self._phase.reason)

    def _count(self, verdict: RankVerdict, now: float) -> None:
        rank = verdict.dp_rank
        stuck_at = self._stuck_at.pop(rank, None)
        if stuck_at is not None:
            self.stalled_seconds[rank] += now - stuck_at
        if verdict.state in _STUCK:
            self._stuck_at[rank] = now
            self.stalls[rank] += stuck_at is None

    def _follow_rank(self, evidence: RankEvidence, verdict: RankVerdict, now: float) -> None:
        """A stall that turns into a hang stays one event."""
        rank, state = verdict.dp_rank, verdict.state
        summary, event = f"rank {rank} {state}", self._ranks.get(rank)
        if event is not None and event.summary != summary:
            if state == "hung" and event.summary.endswith("stalled"):
                event.summary, event.reason = summary, verdict.reason
            else:
                event.ended_at = now
                del self._ranks[rank]
        if rank not in self._ranks and state in (*_STUCK, "dead", "paused"):
            began_at = evidence.owes_progress_since if state in _STUCK else now
            self._ranks[rank] = self._history.begin("rank", summary, verdict.reason, began_at)
