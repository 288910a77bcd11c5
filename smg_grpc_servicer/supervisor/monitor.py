"""Holds what the supervisor knows, and draws the server's status from it."""

import os

import msgspec

from smg_grpc_servicer.health.evidence import RankEvidence
from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.health.verdicts import (
    RankVerdict,
    Timeouts,
    Trouble,
    judge_rank,
    judge_services,
    overdue_state,
    rank_troubles,
)
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.reports import Bulletin, EngineReport
from smg_grpc_servicer.proto.status_pb2 import ServerStatus
from smg_grpc_servicer.supervisor.pool import WorkerPool
from smg_grpc_servicer.supervisor.processes import Processes


class Monitor:
    def __init__(
        self, instance: Instance, pool: WorkerPool, processes: Processes, now: float
    ) -> None:
        self._instance = instance
        self._settings = instance.settings
        self._timeouts = Timeouts(self._settings.stall_timeout, self._settings.hang_timeout)
        self._pool = pool
        self._processes = processes
        self._started_at = self._had_worker_at = now
        self.lifecycle = Lifecycle(now)
        self.model = ""
        # As they were opened; None for one that is off.
        self.health_port: int | None = None
        self.metrics_port: int | None = None
        self.report: EngineReport | None = None
        self.dead_ranks: dict[int, str] = {}
        self.accepts_while_draining = True

    @property
    def evidence(self) -> list[RankEvidence]:
        return self.report.ranks if self.report else []

    def status(self, now: float) -> ServerStatus:
        lifecycle = self.lifecycle
        status = ServerStatus(
            instance_id=self._instance.id,
            phase=lifecycle.phase,
            phase_age_seconds=now - lifecycle.since,
            model=self.model,
            health_port=self.health_port,
            metrics_port=self.metrics_port,
        )
        ranks = [self._add_rank(status, evidence, now) for evidence in self.evidence]
        troubles = self._own_troubles(now) + rank_troubles(ranks)
        for service, verdict in judge_services(lifecycle, troubles).items():
            status.verdicts.add(service=service, serving=verdict.serving, reason=verdict.reason)
        for slot in self._pool.slots:
            status.warmup.workers.add(worker=slot.number, **msgspec.structs.asdict(slot.warmup))
        status.processes.add(role="supervisor", name="supervisor", pid=os.getpid())
        for process in self._processes.watched.values():
            status.processes.add(role=process.role, name=process.name, pid=process.pid)
        return status

    def bulletin(self, status: ServerStatus, now: float) -> Bulletin:
        return Bulletin(
            sent_at=now,
            status=status.SerializeToString(),
            refusal=self._refusal(status),
            loads=[(rank.load, rank.load_at) for rank in self.evidence if rank.load is not None],
            signal_at=max((rank.signal_at for rank in self.evidence), default=None),
            in_flight=self._pool.in_flight,
            started_at=self._started_at,
            prefill_pending_tokens=sum(slot.prefill_pending_tokens for slot in self._pool.slots),
            has_streams=any(slot.has_streams for slot in self._pool.slots),
        )

    def _add_rank(self, status: ServerStatus, evidence: RankEvidence, now: float) -> RankVerdict:
        number = evidence.dp_rank
        if number in self.dead_ranks:
            verdict = RankVerdict(number, "dead", self.dead_ranks[number])
        elif not self.lifecycle.has_served:
            # First steps can compile kernels for minutes; --warmup-timeout bounds those.
            verdict = RankVerdict(number, "starting")
        else:
            verdict = judge_rank(evidence, now, self._timeouts)
        rank = status.ranks.add(
            dp_rank=number,
            state=verdict.state,
            reason=verdict.reason,
            signal_age_seconds=now - evidence.signal_at,
            progress_age_seconds=now - evidence.progress_at,
        )
        if load := evidence.load:
            rank.load.running_requests = load.running
            rank.load.waiting_requests = load.report.get("num_waiting_reqs", load.queued)
            rank.load.token_usage = load.report.get("token_usage", 0.0)
            rank.load.age_seconds = now - evidence.load_at
        return verdict

    def _own_troubles(self, now: float) -> list[Trouble]:
        serving = self.lifecycle.phase == "serving"
        if self._pool.can_serve or self._settings.is_follower or not serving:
            self._had_worker_at = now
        if self.report is None or not self.lifecycle.has_served:
            return []
        troubles = []
        silence = now - self.report.sent_at
        if state := overdue_state(silence, self._timeouts):
            troubles.append(
                Trouble(state, f"the request manager has been silent for {silence:.1f} s")
            )
        if (without := now - self._had_worker_at) > 0:
            state = overdue_state(without, self._timeouts) or "stalled"
            troubles.append(Trouble(state, "no worker is warm and answering"))
        return troubles

    def _refusal(self, status: ServerStatus) -> str:
        verdicts = {verdict.service: verdict for verdict in status.verdicts}
        # A stalled rank may yet resume. Behind a hung one, retries would pile up without end.
        for service in ("liveness", "startup"):
            if not verdicts[service].serving:
                return str(verdicts[service].reason)
        return "" if self.accepts_while_draining else "the server is draining"
