"""Runs a server from its first open port to its last ended process."""

import asyncio
import functools
import os
import signal
import time

from prometheus_client.core import Metric

from smg_grpc_servicer.errors import one_line
from smg_grpc_servicer.health.engine_run import Incident
from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.health.server import Judgement
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc import reports
from smg_grpc_servicer.ipc.link import Link, listen
from smg_grpc_servicer.proto.status_pb2 import ServerStatus
from smg_grpc_servicer.rpc.board import Board
from smg_grpc_servicer.shm.describe import describe_shm
from smg_grpc_servicer.standby.handover import WEIGHT_CACHE_RUN
from smg_grpc_servicer.supervisor.admin import Admin
from smg_grpc_servicer.supervisor.engine.engines import Engines
from smg_grpc_servicer.supervisor.engine.restarts import Restarts
from smg_grpc_servicer.supervisor.engine.runs import Runs
from smg_grpc_servicer.supervisor.episodes import Episodes
from smg_grpc_servicer.supervisor.front_end_metrics import front_end_metrics
from smg_grpc_servicer.supervisor.full_folders import full_folders
from smg_grpc_servicer.supervisor.history import History
from smg_grpc_servicer.supervisor.metrics import (
    load_metrics,
    own_metrics,
    recovery_metrics,
    request_metrics,
)
from smg_grpc_servicer.supervisor.monitor import Monitor
from smg_grpc_servicer.supervisor.narrator import Narrator
from smg_grpc_servicer.supervisor.pool import Slot, WorkerPool
from smg_grpc_servicer.supervisor.processes import Process, Processes
from smg_grpc_servicer.supervisor.runtime_files import RuntimeFiles
from smg_grpc_servicer.supervisor.shutdown import Shutdown
from smg_grpc_servicer.supervisor.side_ports import SidePorts

# Seconds that the kernel gets to end what is killed.
_KILL_PATIENCE = 10.0
# A process that explains its end does so just before it, on another socket.
_EXPLANATION_WAIT = 0.05
# For a hung scheduler's stack, before a restart ends it.
_STACK_WAIT = 3.0
_SIGNALS_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


class Supervisor:
    def __init__(self, instance: Instance, segments_swept: int, files: RuntimeFiles) -> None:
        self._files = files
        self._instance = instance
        self._settings = instance.settings
        self._swept = segments_swept
        self._describe_shm = functools.partial(
            describe_shm, instance.id, os.getpid(), segments_swept
        )
        self._processes = Processes(self._on_process_end)
        self._pool = WorkerPool(self._settings, self._processes)
        self._lifecycle = Lifecycle(time.monotonic())
        self._runs = Runs(
            instance, self._lifecycle, self._pool, self._publish, self._on_engine_failure
        )
        self._monitor = Monitor(instance, self._lifecycle, self._runs, self._pool, self._processes)
        self._narrator = Narrator(self._settings, self._monitor, self._processes)
        # If the ticks stop, this port must not go on repeating the last answer either.
        self._board = Board(stale_after=self._settings.stall_timeout)
        self._engines = Engines(instance, self._processes)
        self._history = History()
        self._episodes = Episodes(self._history)
        self._shutdown = Shutdown(
            instance, self._monitor, self._pool, self._processes, self._publish
        )
        self._fail = self._shutdown.fail
        self._restarts = Restarts(
            *(instance, self._engines, self._pool, self._lifecycle),
            *(self._runs, self._history, self._shutdown),
        )
        self._admin = Admin(
            *(self._settings, self._lifecycle, self._runs, self._pool, self._history),
            restart=lambda: self._restart(Incident("operator", "an operator asked for it")),
            publish=self._publish,
        )

    async def run(self) -> int:
        """Return the exit code, or raise FatalError with the cause of a failure."""
        shutdown, monitor = self._shutdown, self._monitor
        shutdown.listen_for_signals()
        ports = SidePorts(self._instance, self._board, self._describe_shm, self._admin.perform)
        try:
            await listen(self._instance.supervisor_socket, self._accept)
            monitor.health_port, monitor.metrics_port = await ports.open(
                self._metrics, lambda: self._engines.series.collect(self._lifecycle.run.number)
            )
            self._pool.start()
            self._tick()
            await shutdown.drained()
            self._restarts.stop()
            await shutdown.stop(self._runs.manager_link)
        finally:
            shutdown.is_stopping = True
            self._restarts.stop()
            await self._processes.kill_all(_KILL_PATIENCE)
            self._pool.accounts.close_all()
            await shutdown.outlast_a_scrape()
            await ports.close()
        return shutdown.exit_code()

    def _tick(self) -> None:
        now = time.monotonic()
        asyncio.get_running_loop().call_later(self._settings.tick, self._tick)
        if self._shutdown.is_stopping:
            # The verdicts stand while we end the processes ourselves.
            self._board.post(self._board.status(), now)
            return
        self._monitor.tick(now)
        self._files.restore()
        self._engines.series.restore()
        self._processes.reap()
        self._pool.step()
        try:
            self._engines.tick()
        except OSError as error:
            self._fail(f"the restart failed: {one_line(error)}")
        self._publish()

    def _publish(self) -> None:
        if self._shutdown.is_stopping:
            return
        now = time.monotonic()
        self._advance(now)
        judgement = self._monitor.judge(now)
        self._episodes.observe(self._lifecycle, self._monitor.evidence, judgement.ranks, now)
        trouble = judgement.engine_trouble
        if trouble and trouble.state == "hung" and self._restarts.takes_failures:
            # Told to the log and to nobody else: liveness must not fail for a moment.
            self._narrator.tell_ranks(self._monitor.status(now))
            self._restart(Incident("hang", trouble.description, self._engines.is_stopped))
            return
        status = self._status(now)
        self._board.post(status, now)
        self._pool.publish(self._bulletin(status, judgement, now))
        self._narrator.tell(status)

    def _bulletin(self, status: ServerStatus, judgement: Judgement, now: float) -> reports.Bulletin:
        bulletin = self._monitor.bulletin(status, judgement, now)
        self._restarts.add_orders(bulletin, judgement)
        if len(self._pool.slots) > 1 and not self._settings.skip_server_warmup:
            bulletin.warmup_lock = self._files.warmup_lock()
        return bulletin

    def _advance(self, now: float) -> None:
        lifecycle, pool = self._lifecycle, self._pool
        # SGLang's import takes every core, so it waits until the serving port is open.
        if lifecycle.phase == "loading" and not self._engines.has_started and pool.all_listening:
            try:
                self._engines.start(is_restart=False)
            except OSError as error:
                self._fail(f"cannot start the request manager: {error}")
        self._runs.advance(now)
        self._restarts.step(now)
        self._monitor.look_at_workers(now)

    def _status(self, now: float) -> ServerStatus:
        status = self._monitor.status(now)
        self._restarts.describe(status.recovery, now)
        return status

    def _metrics(self) -> list[Metric]:
        monitor, pool, now = self._monitor, self._pool, time.monotonic()
        self._shutdown.on_scrape(now)
        status, shm = self._status(now), self._describe_shm()
        metrics = own_metrics(status, monitor.evidence, pool, shm, monitor.dropped_log_lines)
        metrics += request_metrics(pool, self._settings.latency_buckets)
        metrics += recovery_metrics(self._restarts, pool, self._shutdown)
        metrics += load_metrics(monitor.evidence, monitor.queues(now), self._episodes)
        if self._settings.enable_metrics and pool.facts and not self._settings.is_follower:
            metrics += front_end_metrics(pool.facts.series, pool.accounts.stats.front_end)
        return metrics

    def _accept(self) -> Link:
        return Link(reports.ToSupervisor, self._on_message, self._on_close)

    def _on_close(self, link: Link) -> None:
        if not self._lifecycle.failure:
            self._pool.lost.pop(link, None)

    def _on_message(self, link: Link, message: object) -> None:
        slot = self._pool.slot_of(link)
        match message:
            case reports.WorkerReport():
                self._pool.lost[link] = message.lost
                # A worker's last report can be read after its end.
                if message.stats is not None:
                    self._pool.accounts.stats.add(message.stats)
                if slot is not None and self._pool.on_report(slot, message):
                    self._publish()
            case reports.Hello():
                self._on_hello(link, message)
            case reports.Conviction() | reports.KilledOnTrial() | reports.BlankFailed():
                self._restarts.on_finding(message)
                self._publish()
            case reports.AbortInWorkers():
                self._pool.tell(message)
            case reports.WorkerFailure():
                link.send(reports.Stop(message.cause))
                self._on_worker_failure(slot, message.cause)
            case reports.AwaitingHandover():
                self._engines.on_awaiting_handover(link, message.pid)
            case reports.WeightsCached():
                self._engines.on_weights_cached(message.files)
            case reports.EngineFailure() if message.run == WEIGHT_CACHE_RUN:
                self._on_weight_cache_failure(message.cause)
            case reports.FromEngine() if message.run == self._lifecycle.run.number:
                self._on_engine_message(link, message)
            case reports.EngineFailure():
                self._engines.on_others_failure(message)

    def _on_engine_message(self, link: Link, message: reports.FromEngine) -> None:
        match message:
            case reports.EngineReport():
                self._monitor.on_report(message)
                self._runs.on_report(message)
            case reports.EngineProcess():
                self._on_engine_process(message)
            case reports.KeepsRecord():
                self._runs.on_record(message)
            case reports.TookOver():
                self._engines.on_took_over()
            case reports.ReadingFiles():
                self._runs.reading = message.files
            case reports.EngineLoaded():
                self._runs.on_loaded(link, message)
                self._publish()
            case reports.ControlEnded():
                reason = message.failure and f"failed: {message.failure}"
                self._history.add("control", message.name, reason, message.seconds)
            case reports.EngineFailure():
                self._on_engine_failure(message.cause)

    def _on_engine_failure(self, cause: str) -> None:
        if self._restarts.takes_failures:
            self._restarts.explain(cause)
            self._restart(Incident("crash", cause, has_own_words=True))
        else:
            self._fail(cause)

    def _on_weight_cache_failure(self, cause: str) -> None:
        """The engine's weights are gone with it. The next engine starts behind a new one."""
        had_loaded = self._engines.lose_weight_cache()
        if had_loaded and self._restarts.takes_failures:
            self._restart(Incident("crash", cause, was_signalled=True))
        else:
            self._fail(cause)

    def _on_worker_failure(self, slot: Slot | None, cause: str) -> None:
        if slot is not None:
            slot.failure = cause
        # Once the engine is up, one worker's failure must not end the requests of the others.
        run = self._lifecycle.run
        if not run.is_warm and not (slot and slot.is_attached):
            self._fail(f"the restart failed: {cause}" if run.outage else cause)

    def _on_hello(self, link: Link, hello: reports.Hello) -> None:
        now = time.monotonic()
        welcome = self._pool.welcome(link, hello, self._lifecycle, self._swept)
        link.send(self._bulletin(self._status(now), self._monitor.judge(now), now))
        link.send(welcome)
        self._pool.introduce_engine(link)

    def _on_engine_process(self, message: reports.EngineProcess) -> None:
        process = self._processes.watched.get(message.pid)
        if process is None:
            self._processes.watch(Process(message.role, message.name, message.pid, message.dp_rank))
        elif message.dp_rank is not None:
            process.name, process.dp_rank = message.name, message.dp_rank

    def _on_process_end(self, process: Process) -> None:
        loop = asyncio.get_running_loop()
        if process.role == "worker":
            is_ours = any(s.process is process and not s.is_attached for s in self._pool.slots)
            # It would exit the same way each time, and the server would never start.
            if is_ours and not self._lifecycle.has_served and (process.exit_code or 0) > 0:
                loop.call_later(_EXPLANATION_WAIT, self._fail, process.describe_end())
                self._pool.stop_replacing()
            failure = next(slot.failure for slot in self._pool.slots if slot.process is process)
            self._history.add("worker", process.describe_end(), failure)
            self._pool.on_end(process)
            self._publish()
        elif self._settings.is_follower and self._lifecycle.phase == "draining":
            # Node 0 has finished, and has told every rank to exit.
            self._shutdown.is_stopping = True
        elif self._shutdown.is_stopping or process.role == "dismissed":
            return
        elif process.role == "weight-cache":
            self._on_weight_cache_failure(process.describe_end())
        elif process.role == "standby":
            self._engines.lose_standby(process.describe_end())
        else:
            self._on_engine_death(process)

    def _on_engine_death(self, process: Process) -> None:
        first = self._processes.first_cause(process)
        cause = first.describe_end()
        if self._restarts.takes_failures:
            by_signal = -(first.exit_code or 0)
            was_signalled = first.exit_code is None or by_signal in _SIGNALS_FROM_OUTSIDE
            incident = Incident("crash", cause, was_signalled, has_own_words=by_signal > 0)
            # Its parent may have taken the exit code first.
            may_be_sigbus = by_signal == signal.SIGBUS or first.exit_code is None
            if may_be_sigbus and full_folders(self._instance):
                incident.met_a_full_folder = True
            self._restart(incident)
            return
        if process.dp_rank is not None:
            self._lifecycle.run.dead_ranks[process.dp_rank] = cause
        asyncio.get_running_loop().call_later(_EXPLANATION_WAIT, self._fail, cause)

    def _restart(self, incident: Incident) -> None:
        async def last_look() -> None:
            await asyncio.sleep(_EXPLANATION_WAIT)
            await self._shutdown.wait(lambda: not self._narrator.is_reading_stacks, _STACK_WAIT)
            self._monitor.forget_loads()

        had_loaded = self._lifecycle.run.is_loaded
        if not self._shutdown.is_stopping and self._runs.end(incident):
            self._restarts.replace(incident, last_look, had_loaded=had_loaded)
            self._publish()
