"""The verdicts on a whole server: its ranks, and its own processes."""

from typing import NamedTuple

from smg_grpc_servicer.health.engine_run import EngineRun
from smg_grpc_servicer.health.evidence import RankEvidence
from smg_grpc_servicer.health.gaps import GapDetector
from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.health.verdicts import (
    RankVerdict,
    Timeouts,
    Trouble,
    Verdict,
    judge_rank,
    judge_services,
    overdue_state,
    rank_troubles,
)

# Connections go on landing on a frozen worker, so it is not given the whole hang timeout.
_STALL_TIMEOUTS_UNTIL_KILLED = 3
# A worker that has not said hello is still importing, which a cold disk makes slow.
_LEAST_TIME_TO_IMPORT = 60.0


class Judgement(NamedTuple):
    ranks: list[RankVerdict]
    services: dict[str, Verdict]
    # The worst of what a new engine would mend.
    engine_trouble: Trouble | None = None


class ServerWatch:
    """Only `tick` and `saw_workers` change it, so asking for a verdict has no effect."""

    def __init__(self, timeouts: Timeouts, tick: float, now: float) -> None:
        self._timeouts = timeouts
        self._gaps = GapDetector(tick, timeouts.stall, now)
        # The gaps in our own running since the request manager's last report, and their end.
        self._missed, self._resumed_at = 0.0, now
        self._workerless_since: float | None = None
        self._can_queue = False

    def tick(self, reported_at: float, now: float) -> None:
        if reported_at >= self._resumed_at:
            self._missed = 0.0
        if gap := self._gaps.tick(now):
            self._missed, self._resumed_at = self._missed + gap, now
            if self._workerless_since is not None:
                self._workerless_since = min(now, self._workerless_since + gap)

    def saw_workers(
        self, lifecycle: Lifecycle, now: float, *, can_serve: bool, can_queue: bool
    ) -> None:
        self._can_queue = can_queue
        if can_serve or lifecycle.phase != "serving":
            self._workerless_since = None
        elif self._workerless_since is None:
            self._workerless_since = now

    def judge(
        self,
        lifecycle: Lifecycle,
        evidence: list[RankEvidence],
        reported_at: float,
        set_aside: list[str],
        now: float,
    ) -> Judgement:
        """`evidence` is from the request manager's report of `reported_at`."""
        as_of = now - self._unwatched(reported_at, now)
        ranks = [self._judge_rank(each, lifecycle.run, reported_at, as_of) for each in evidence]
        of_engine = rank_troubles(ranks)
        silence = as_of - reported_at
        if lifecycle.run.is_warm and (state := overdue_state(silence, self._timeouts)):
            of_engine.insert(0, Trouble(state, _manager_is_silent(silence)))
        troubles = of_engine + self._worker_troubles(now)
        services = judge_services(lifecycle, troubles, set_aside, queues=self._can_queue)
        worst = max(of_engine, key=lambda trouble: trouble.state != "stalled", default=None)
        return Judgement(ranks, services, worst)

    def _unwatched(self, reported_at: float, now: float) -> float:
        """For how long since that report we did not run, and perhaps everyone else with us."""
        latest = self._gaps.gap_before(now)
        resumed_at = now if latest else self._resumed_at
        return max(0.0, min(self._missed + latest, resumed_at - reported_at))

    def _judge_rank(
        self,
        evidence: RankEvidence,
        run: EngineRun,
        reported_at: float,
        now: float,
    ) -> RankVerdict:
        if evidence.dp_rank in run.dead_ranks:
            return RankVerdict(evidence.dp_rank, "dead", run.dead_ranks[evidence.dp_rank])
        if not run.is_warm:
            # First steps can compile kernels for minutes; --warmup-timeout bounds those.
            return RankVerdict(evidence.dp_rank, "starting")
        verdict = judge_rank(evidence, now, self._timeouts)
        is_unreported = now - reported_at >= self._timeouts.stall / 2
        if is_unreported and verdict.state in ("stalled", "hung"):
            # Its evidence ages because no newer comes, which is not the rank's doing.
            return verdict._replace(reason=_manager_is_silent(now - reported_at))
        return verdict

    def _worker_troubles(self, now: float) -> list[Trouble]:
        if self._workerless_since is None:
            return []
        without = now - self._gaps.gap_before(now) - self._workerless_since
        state = overdue_state(without, self._timeouts) or "stalled"
        return [Trouble(state, "no worker is warm and answering")]


def _manager_is_silent(seconds: float) -> str:
    return f"the request manager has been silent for {seconds:.1f} s"


def worker_answers(silence: float, timeouts: Timeouts) -> bool:
    return silence < timeouts.stall


def worker_is_lost(silence: float, timeouts: Timeouts, *, said_hello: bool) -> bool:
    if not said_hello:
        return silence >= max(timeouts.hang, _LEAST_TIME_TO_IMPORT)
    return silence >= min(timeouts.hang, timeouts.stall * _STALL_TIMEOUTS_UNTIL_KILLED)
