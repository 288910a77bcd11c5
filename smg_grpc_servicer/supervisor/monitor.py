"""Holds what the supervisor knows, and draws the server's status from it."""

import os

import msgspec

from smg_grpc_servicer.control.admission import admission, set_aside
from smg_grpc_servicer.health.evidence import RankEvidence
from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.health.server import Judgement, ServerWatch
from smg_grpc_servicer.health.verdicts import RankVerdict, Timeouts
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.reports import Bulletin, EngineReport
from smg_grpc_servicer.logs.outlet import dropped_log_lines
from smg_grpc_servicer.outcomes import Patience
from smg_grpc_servicer.patch_table import OPTIONAL
from smg_grpc_servicer.proto.status_pb2 import ServerStatus
from smg_grpc_servicer.supervisor.engine.runs import Runs
from smg_grpc_servicer.supervisor.pool import WorkerPool
from smg_grpc_servicer.supervisor.processes import Processes
from smg_grpc_servicer.supervisor.queues import Queue, add_to_queues, queue_depths, split_queue


class Monitor:
    def __init__(
        self,
        instance: Instance,
        lifecycle: Lifecycle,
        runs: Runs,
        pool: WorkerPool,
        processes: Processes,
    ) -> None:
        now = lifecycle.since
        self._instance = instance
        self._runs = runs
        self._settings = instance.settings
        timeouts = Timeouts(self._settings.stall_timeout, self._settings.hang_timeout)
        self._watch = ServerWatch(timeouts, self._settings.tick, now)
        self._long_gap = Patience(self._settings.stall_timeout).long_gap
        self._pool = pool
        self._processes = processes
        self._started_at = now
        self.lifecycle = lifecycle
        # As they were opened; None for one that is off.
        self.health_port: int | None = None
        self.metrics_port: int | None = None
        self.report: EngineReport | None = None
        # Earlier engines' last report, with the counts of all before it.
        self._counted: EngineReport | None = None

    @property
    def evidence(self) -> list[RankEvidence]:
        return self.report.ranks if self.report else []

    @property
    def dropped_log_lines(self) -> int:
        of_manager = self.report.dropped_log_lines if self.report else 0
        return dropped_log_lines() + of_manager + self._pool.dropped_log_lines

    @property
    def _is_gated(self) -> bool:
        gate = self._runs.actual.gate if self._runs.actual else None
        return gate is not None and gate.stops != "none" and self.lifecycle.run.is_warm

    def on_report(self, report: EngineReport) -> None:
        if self.report is not None and report.run != self.report.run:
            self._counted = self.report
        if self._counted is not None:
            report.dropped_log_lines += self._counted.dropped_log_lines
            for rank, earlier in zip(report.ranks, self._counted.ranks, strict=True):
                rank.requestless_signals += earlier.requestless_signals
                rank.request_backed_signals += earlier.request_backed_signals
        add_to_queues(report.ranks, report.behind_siblings)
        self.report = report

    def forget_loads(self) -> None:
        for rank in self.evidence:
            rank.load = None

    def tick(self, now: float) -> None:
        self._watch.tick(self._reported_at(now), now)

    def look_at_workers(self, now: float) -> None:
        can_serve = self._pool.can_serve or self._settings.is_follower
        self._watch.saw_workers(
            self.lifecycle, now, can_serve=can_serve, can_queue=self._pool.can_queue
        )

    def status(self, now: float) -> ServerStatus:
        lifecycle = self.lifecycle
        status = ServerStatus(
            instance_id=self._instance.id,
            phase=lifecycle.phase,
            phase_age_seconds=now - lifecycle.since,
            health_port=self.health_port,
            metrics_port=self.metrics_port,
            requests_in_flight=self._pool.in_flight,
        )
        wanted = self._runs.wanted
        status.cordoned, status.paused = bool(wanted.cordon), wanted.pause
        for name, seconds in msgspec.structs.asdict(self._runs.limits).items():
            setattr(status.timeouts, f"{name}_seconds", seconds)
        status.admin_socket = self._instance.admin_socket
        for name in self._settings.disable_patches:
            status.disabled_patches.add(name=name, cost=OPTIONAL[name].cost)
        if (facts := self._pool.facts) and wanted.weights:
            status.model = facts.model_info.get("served_model_name", "")
            status.weight_version, status.weights_id = wanted.weights.version, wanted.weights_id
        arrivals = (slot.oldest_at for slot in self._pool.slots if slot.oldest_at)
        status.oldest_request_age_seconds = max(0.0, now - min(arrivals, default=now))
        judgement, depths = self.judge(now), self.queue_depths(now)
        for evidence, rank, depth in zip(self.evidence, judgement.ranks, depths, strict=True):
            _add_rank(status, evidence, rank, depth, now)
        for service, verdict in judgement.services.items():
            status.verdicts.add(service=service, serving=verdict.serving, reason=verdict.reason)
        for slot in self._pool.slots:
            status.warmup.workers.add(worker=slot.number, **msgspec.structs.asdict(slot.warmup))
        status.processes.add(role="supervisor", name="supervisor", pid=os.getpid())
        for process in self._processes.watched.values():
            status.processes.add(role=process.role, name=process.name, pid=process.pid)
        return status

    def bulletin(self, status: ServerStatus, judgement: Judgement, now: float) -> Bulletin:
        wanted, actual = self._runs.wanted, self._runs.actual
        admitted = admission(self.lifecycle, wanted, actual, judgement, self._settings, now)
        weights, model_info = wanted.weights, {}
        if weights and weights.update:
            model_info = {
                "model_path": weights.update.model_path,
                "weight_version": weights.version,
            }
        return Bulletin(
            sent_at=now,
            status=status.SerializeToString(),
            refusal=admitted.refusal,
            model_info=model_info,
            limits=self._runs.limits,
            queued_samples={slot.number: slot.queued_samples for slot in self._pool.slots},
            logging=wanted.logging,
            loads=[(rank.load, rank.load_at) for rank in self.evidence if rank.load is not None],
            signal_at=max((rank.signal_at for rank in self.evidence), default=None),
            in_flight=self._pool.in_flight,
            started_at=self._started_at,
            prefill_pending_tokens=sum(slot.prefill_pending_tokens for slot in self._pool.slots),
            has_streams=any(slot.has_streams for slot in self._pool.slots),
            is_gated=self._is_gated,
            is_stuck=self._is_stuck(now),
            is_draining=self.lifecycle.phase == "draining",
        )

    def queue_depths(self, now: float) -> list[int]:
        unfinished = sum(slot.unfinished for slot in self._pool.slots)
        return queue_depths(self.evidence, unfinished, now, is_gated=self._is_gated)

    def queues(self, now: float) -> list[Queue]:
        is_restarting = self.lifecycle.run.outage is not None
        return [
            split_queue(depth, rank, is_restarting=is_restarting)
            for depth, rank in zip(self.queue_depths(now), self.evidence, strict=True)
        ]

    def judge(self, now: float) -> Judgement:
        reported_at = self._reported_at(now)
        reasons = set_aside(self.lifecycle.run, self._runs.wanted, self._runs.actual)
        return self._watch.judge(self.lifecycle, self.evidence, reported_at, reasons, now)

    def _is_stuck(self, now: float) -> bool:
        is_slow = any(now - rank.owes_progress_since >= self._long_gap for rank in self.evidence)
        return is_slow or self._is_gated or self.lifecycle.run.outage is not None

    def _reported_at(self, now: float) -> float:
        return self.report.sent_at if self.report else now


def _add_rank(
    status: ServerStatus, evidence: RankEvidence, verdict: RankVerdict, depth: int, now: float
) -> None:
    rank = status.ranks.add(
        dp_rank=evidence.dp_rank,
        state=verdict.state,
        reason=verdict.reason,
        signal_age_seconds=now - evidence.signal_at,
        progress_age_seconds=now - evidence.progress_at,
    )
    if load := evidence.load:
        rank.load.running_requests = load.running
        rank.load.waiting_requests = depth
        rank.load.token_usage = load.report.get("token_usage", 0.0)
        rank.load.age_seconds = now - evidence.load_at
