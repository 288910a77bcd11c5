"""From evidence to a state for each rank, and from those to an answer for each service.

A rank is judged by one number: how long it has owed progress. A turning loop does not stop
that clock, because a queue that is never admitted also turns. Only work stops it, or an excuse:
nothing to do, a peer or storage to wait for, or a pause or control call of ours.
"""

from typing import Literal, NamedTuple, get_args

from smg_grpc_servicer.health.evidence import RankEvidence
from smg_grpc_servicer.health.lifecycle import Lifecycle, Phase

RankState = Literal[
    "starting",
    "idle",
    "busy",
    "maintenance",
    "waiting_on_peer",
    "paused",
    "stalled",
    "hung",
    "dead",
]

SCHEDULER_SERVICE = "sglang.grpc.scheduler.SglangScheduler"

# A rank that sent tokens this recently is busy, whatever its last load sample says.
_BUSY_AFTER_TOKENS = 1.0


class Timeouts(NamedTuple):
    stall: float
    hang: float


class RankVerdict(NamedTuple):
    dp_rank: int
    state: RankState
    reason: str = ""


class Verdict(NamedTuple):
    serving: bool
    reason: str


class Trouble(NamedTuple):
    """A rank, or one of our own processes, that is not as it should be."""

    state: RankState
    description: str


class _Rule(NamedTuple):
    passes_in: tuple[Phase, ...]
    fails_on: tuple[RankState, ...]
    heeds_operator: bool = False


_READINESS = _Rule(("serving",), ("dead", "hung", "stalled"), heeds_operator=True)
_RULES = {
    "liveness": _Rule(get_args(Phase), ("dead", "hung")),
    "readiness": _READINESS,
    SCHEDULER_SERVICE: _READINESS,
    # Used both for liveness and for "has it started", so it sits between the two.
    "": _Rule(("serving", "recovering"), ("dead", "hung")),
}

_PHASE_REASONS = {
    "loading": "the model is loading",
    "warming": "warm-up is running",
    "serving": "serving",
    "recovering": "the engine is restarting",
    "draining": "the server is draining",
}


def overdue_state(seconds: float, timeouts: Timeouts) -> RankState | None:
    if seconds >= timeouts.hang:
        return "hung"
    return "stalled" if seconds >= timeouts.stall else None


def judge_rank(evidence: RankEvidence, now: float, timeouts: Timeouts) -> RankVerdict:
    rank, load, maintenance = evidence.dp_rank, evidence.load, evidence.maintenance
    if maintenance is not None and now < maintenance.until:
        return RankVerdict(rank, "maintenance", f"{maintenance.call} is running")
    if state := overdue_state(now - evidence.owes_progress_since, timeouts):
        cause = _why_stuck(evidence, now, timeouts)
        return RankVerdict(
            rank, state, f"no progress for {now - evidence.progress_at:.1f} s: {cause}"
        )
    if load is not None and load.is_paused:
        return RankVerdict(rank, "paused")
    if load is not None and load.only_waits_on_peer:
        if load.waits_on_storage:
            return RankVerdict(rank, "waiting_on_peer", f"{load.queued} requests wait for storage")
        waiting = load.awaiting_peer + load.transferring
        return RankVerdict(rank, "waiting_on_peer", f"{waiting} requests wait for a peer")
    sent_tokens = evidence.tokens_at is not None and now - evidence.tokens_at < _BUSY_AFTER_TOKENS
    return RankVerdict(rank, "busy" if sent_tokens or (load and not load.is_idle) else "idle")


def _why_stuck(evidence: RankEvidence, now: float, timeouts: Timeouts) -> str:
    silence = now - evidence.signal_at
    if evidence.maintenance is not None:
        return f"{evidence.maintenance.call} overran its budget"
    # A turning loop answers a probe at least this often.
    if silence >= timeouts.stall * 0.75:
        return f"its loop has been silent for {silence:.1f} s"
    if evidence.probe_error:
        return f"probes fail ({evidence.probe_error})"
    if evidence.computes_nan:
        return "the model's numbers are not finite"
    if evidence.load_is_missing:
        return "it sends no output, and its load samples cannot be read"
    if evidence.load is not None and evidence.load.queued and not evidence.load.running:
        return f"its loop turns, but its queue of {evidence.load.queued} is never admitted"
    if evidence.probe_sent_at is not None:
        return f"its loop turns, but a probe has waited {now - evidence.probe_sent_at:.1f} s"
    return "its loop turns, but no work finishes"


def rank_troubles(ranks: list[RankVerdict]) -> list[Trouble]:
    return [
        Trouble(rank.state, f"rank {rank.dp_rank} is {rank.state}: {rank.reason}")
        for rank in ranks
        if rank.state in _READINESS.fails_on
    ]


def restarting(cause: str) -> str:
    return f"{_PHASE_REASONS['recovering']}: {cause}"


def judge_services(
    lifecycle: Lifecycle, troubles: list[Trouble], set_aside: list[str], *, queues: bool
) -> dict[str, Verdict]:
    """`set_aside` are the reasons for which an operator's calls keep the server unready.

    With `queues`, new requests can wait for a restart, which then leaves the server ready.
    """
    phase_reason = lifecycle.failure or _PHASE_REASONS[lifecycle.phase]
    if lifecycle.phase == "recovering" and (outage := lifecycle.run.outage):
        phase_reason = restarting(outage.cause)
    started = lifecycle.has_served
    verdicts = {"startup": Verdict(started, "warm-up has finished" if started else phase_reason)}
    for service, rule in _RULES.items():
        is_waived = queues and lifecycle.phase == "recovering" and rule is _READINESS
        fails_on = () if is_waived else rule.fails_on
        causes = [trouble.description for trouble in troubles if trouble.state in fails_on]
        causes += set_aside if rule.heeds_operator else ()
        if lifecycle.failure or not (is_waived or lifecycle.phase in rule.passes_in):
            verdicts[service] = Verdict(False, phase_reason)
        else:
            verdicts[service] = Verdict(not causes, "; ".join(causes) or phase_reason)
    return verdicts
