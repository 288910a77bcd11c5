"""Logs each change of state once."""

import logging
import os
import shutil
import subprocess
import sys
import threading
import time
from typing import TYPE_CHECKING

from smg_grpc_servicer.proto.status_pb2 import Rank, ServerStatus
from smg_grpc_servicer.recovery.wording import describe_step
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.supervisor.monitor import Monitor
from smg_grpc_servicer.supervisor.processes import Process, Processes

if TYPE_CHECKING:
    from rich.progress import Progress

logger = logging.getLogger(__name__)

# These alternate with traffic, many times a second.
_WORKING = ("starting", "idle", "busy", "waiting_on_peer")
_NOTE_EVERY = 15
_STACK_DUMP_TIMEOUT = 20
_LEAST_BETWEEN_STALLS_STACKS = 60.0


class Narrator:
    def __init__(self, settings: Settings, monitor: Monitor, processes: Processes) -> None:
        self._settings = settings
        self._monitor = monitor
        self._processes = processes
        self._said: dict[object, object] = {"loading": 0, "readiness": True, "liveness": True}
        self._bar: Progress | None = None
        self._dumping: threading.Thread | None = None
        self._next_stack_at = 0.0

    @property
    def is_reading_stacks(self) -> bool:
        return self._dumping is not None and self._dumping.is_alive()

    def tell(self, status: ServerStatus) -> None:
        self._draw_warmup(status)
        if self._is_news("phase", status.phase):
            self._tell_phase(status)
        waited = int(status.phase_age_seconds) // _NOTE_EVERY * _NOTE_EVERY
        if status.phase == "loading" and self._is_news("loading", waited):
            logger.info("still loading, after %d s", waited)
        if status.phase == "draining" and self._is_news("drain", waited):
            self._tell_drain(status)
        self._tell_recovery(status)
        self.tell_ranks(status)
        for verdict in status.verdicts if status.phase == "serving" else ():
            if verdict.service in self._said and self._is_news(verdict.service, verdict.serving):
                if verdict.serving:
                    logger.info("%s passes again", verdict.service)
                else:
                    logger.warning("%s fails: %s", verdict.service, verdict.reason)

    def tell_ranks(self, status: ServerStatus) -> None:
        for rank in status.ranks:
            self._tell_rank(rank)

    def _is_news(self, subject: object, value: object, usual: object = None) -> bool:
        is_news = self._said.get(subject, usual) != value
        self._said[subject] = value
        return is_news

    def _tell_phase(self, status: ServerStatus) -> None:
        settings = self._settings
        if status.phase == "loading":
            health, metrics = "off", "off"
            if status.health_port:
                health = f"on {settings.address(status.health_port)}"
            if status.metrics_port:
                metrics = f"on http://{settings.address(status.metrics_port)}/metrics"
            logger.info("loading; health is %s and metrics %s", health, metrics)
        elif status.phase == "serving" and settings.is_follower:
            logger.info("serving %s as node %d", status.model, settings.node_rank)
        elif status.phase == "serving":
            logger.info("serving %s on %s", status.model, settings.address(settings.port))
        elif status.phase not in ("recovering", "draining", "failed"):
            logger.info(status.phase)

    def _tell_drain(self, status: ServerStatus) -> None:
        if not self._monitor.lifecycle.has_served:
            logger.info("draining")
            return
        left = self._settings.drain_delay + self._settings.drain_timeout - status.phase_age_seconds
        in_flight = status.requests_in_flight
        logger.info("draining: %d requests in flight, %.0f s left", in_flight, max(left, 0))

    def _tell_recovery(self, status: ServerStatus) -> None:
        limits, recovery = status.timeouts, status.recovery
        values = (
            limits.restart_seconds,
            limits.resume_seconds,
            limits.warmup_seconds,
            limits.control_seconds,
        )
        if status.phase == "serving" and self._is_news("timeouts", values):
            logger.info(
                "timeouts: restart %.0f s, resume %.0f s, warm-up %.0f s, control %.0f s", *values
            )
        if self._is_news("step", recovery.step, usual="") and recovery.step:
            logger.info("restart: %s", describe_step(recovery))
        # By this step every worker has judged its requests, and none has sent one again.
        has_counted = recovery.step in ("loading", "restoring", "warming", "trials")
        held = has_counted and recovery.requests_held
        if self._is_news("held", held and recovery.step, usual=False) and held:
            logger.info("restart: holding %d requests", held)

    def _tell_rank(self, rank: Rank) -> None:
        state = "working" if rank.state in _WORKING else rank.state
        is_news = self._is_news(rank.dp_rank, state, usual="working")
        if not is_news or rank.state in ("starting", "dead"):
            return
        if state == "hung":
            self._tell_hang(rank)
        else:
            level = logging.WARNING if state == "stalled" else logging.INFO
            detail = rank.reason or (rank.state if state == "working" else "")
            logger.log(level, "rank %d is %s%s", rank.dp_rank, state, detail and f": {detail}")
        if state == "stalled" and time.monotonic() >= self._next_stack_at:
            self._next_stack_at = time.monotonic() + _LEAST_BETWEEN_STALLS_STACKS
            self._dump_stacks(rank)

    def _tell_hang(self, rank: Rank) -> None:
        report = self._monitor.report
        assert report is not None
        evidence = report.ranks[rank.dp_rank]
        logger.error(
            "rank %d is hung: %s. Last signal %.1f s ago, last progress %.1f s ago, %s; "
            "%d running and %d waiting at its last load sample; %d requests pending on the server",
            *(rank.dp_rank, rank.reason, rank.signal_age_seconds, rank.progress_age_seconds),
            "no probe out" if evidence.probe_sent_at is None else "one probe unanswered",
            *(rank.load.running_requests, rank.load.waiting_requests, report.pending_requests),
        )
        self._dump_stacks(rank)

    def _dump_stacks(self, rank: Rank) -> None:
        watched = self._processes.watched.values()
        schedulers = [process for process in watched if process.dp_rank == rank.dp_rank]
        self._dumping = threading.Thread(target=_log_stacks, args=(schedulers,), daemon=True)
        self._dumping.start()

    def _draw_warmup(self, status: ServerStatus) -> None:
        if status.phase != "warming" or not sys.stderr.isatty():
            if self._bar is not None:
                self._bar.stop()
                self._bar = None
            return
        if self._bar is None:
            # Imported only for a terminal, to keep the supervisor small.
            from rich.console import Console
            from rich.progress import Progress

            self._bar = Progress(console=Console(stderr=True), auto_refresh=False, transient=True)
            self._bar.add_task("warming up", total=None)
            self._bar.start()
        workers = status.warmup.workers
        done = sum(worker.steps_done for worker in workers)
        total = sum(worker.steps_total for worker in workers)
        self._bar.update(self._bar.task_ids[0], completed=done, total=total or None, refresh=True)


def _log_stacks(schedulers: list[Process]) -> None:
    search = os.pathsep.join((os.path.dirname(sys.executable), *os.get_exec_path()))
    py_spy = shutil.which("py-spy", path=search)
    if py_spy is None:
        return
    for scheduler in schedulers:
        command = [py_spy, "dump", "--nonblocking", "--pid", str(scheduler.pid)]
        try:
            dump = subprocess.run(
                command, capture_output=True, text=True, timeout=_STACK_DUMP_TIMEOUT
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            logger.error("no stack of %s: %s", scheduler, error)
        else:
            logger.error("stack of %s:\n%s", scheduler, (dump.stdout or dump.stderr).strip())
