"""Runs a server from its first open port to its last ended process."""

import asyncio
import functools
import logging
import os
import signal
import time
from collections.abc import Callable

import grpc
from prometheus_client.core import Metric

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc import reports
from smg_grpc_servicer.ipc.link import Link, listen
from smg_grpc_servicer.proto.status_pb2 import ServerStatus
from smg_grpc_servicer.recovery.engines import Engines
from smg_grpc_servicer.recovery.restarts import Incident, Restarts
from smg_grpc_servicer.rpc.board import Board
from smg_grpc_servicer.rpc.health_service import HealthService
from smg_grpc_servicer.rpc.server import build_server
from smg_grpc_servicer.rpc.status_service import StatusService
from smg_grpc_servicer.shm.describe import describe_shm
from smg_grpc_servicer.supervisor.doorman import Doorman
from smg_grpc_servicer.supervisor.http import MetricsServer
from smg_grpc_servicer.supervisor.metrics import own_metrics, recovery_metrics
from smg_grpc_servicer.supervisor.monitor import Monitor
from smg_grpc_servicer.supervisor.narrator import Narrator
from smg_grpc_servicer.supervisor.pool import Slot, WorkerPool
from smg_grpc_servicer.supervisor.processes import Process, Processes

logger = logging.getLogger(__name__)

# Seconds that each gets to exit by itself, and that the kernel gets to end what is killed.
_WORKER_GRACE = 1.5
_SCHEDULER_GRACE = 3.0
_KILL_PATIENCE = 10.0
# A process that explains its end does so just before it, on another socket.
_EXPLANATION_WAIT = 0.05
# For a hung scheduler's stack, before a restart ends it.
_STACK_WAIT = 3.0
_SIGNALS_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
_POLL = 0.02
_MOST_HEALTH_CLIENTS = 2048


class Supervisor:
    def __init__(
        self,
        instance: Instance,
        segments_swept: int,
        restore_files: Callable[[], None] = lambda: None,
    ) -> None:
        self._restore_files = restore_files
        self._instance = instance
        self._settings = instance.settings
        self._swept = segments_swept
        self._describe_shm = functools.partial(
            describe_shm, instance.id, os.getpid(), segments_swept
        )
        self._processes = Processes(self._on_process_end)
        self._pool = WorkerPool(self._settings, self._processes)
        self._monitor = Monitor(instance, self._pool, self._processes, time.monotonic())
        self._lifecycle = self._monitor.lifecycle
        self._narrator = Narrator(self._settings, self._monitor, self._processes)
        # If the ticks stop, this port must not go on repeating the last answer either.
        self._board = Board(stale_after=self._settings.stall_timeout)
        self._engines = Engines(instance, self._processes)
        self._restarts = Restarts(instance, self._engines, self._pool, self._lifecycle, self._fail)
        self._manager_link: Link | None = None
        # A worker's last message can arrive after its slot has gone to its replacement.
        self._worker_links: set[Link] = set()
        self._ending = asyncio.Event()
        self._stopping = False
        self._second_signal: int | None = None

    async def run(self) -> int:
        """Return the exit code, or raise FatalError with the cause of a failure."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_signal, number)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
            loop.add_signal_handler(signal.SIGHUP, self._begin_draining)
        services = [HealthService(self._board), StatusService(self._board, self._describe_shm)]
        health_server = build_server(services, [("grpc.so_reuseport", 0)])
        try:
            await listen(self._instance.supervisor_socket, self._accept)
            await self._open_side_ports(health_server)
            self._pool.start()
            self._tick()
            await self._ending.wait()
            await self._drain()
            await self._stop()
        finally:
            self._stopping = True
            self._restarts.stop()
            await self._processes.kill_all(_KILL_PATIENCE)
            await health_server.stop(None)
        if self._lifecycle.failure:
            raise FatalError(self._lifecycle.failure)
        return 0 if self._second_signal is None else 128 + self._second_signal

    async def _open_side_ports(self, health_server: grpc.aio.Server) -> None:
        settings, name = self._settings, f"smg-servicer-{self._instance.id}-health"
        try:
            health_server.add_insecure_port(f"unix-abstract:{name}")
            await health_server.start()
            if settings.health_port is not None:
                door = Doorman(
                    settings.host, settings.health_port, f"\0{name}", _MOST_HEALTH_CLIENTS
                )
                self._monitor.health_port = door.port
            if settings.metrics_port is not None:
                self._monitor.metrics_port = MetricsServer(self._instance, self._metrics).door.port
        except (RuntimeError, OSError) as error:
            raise FatalError(f"cannot open the health or metrics port: {error}") from None

    def _tick(self) -> None:
        now = time.monotonic()
        asyncio.get_running_loop().call_later(self._settings.tick, self._tick)
        if self._stopping:
            # The verdicts stand while we end the processes ourselves.
            self._board.post(self._board.status(), now)
            return
        self._monitor.tick(now)
        self._restore_files()
        self._processes.reap()
        self._pool.step()
        self._publish()

    def _publish(self) -> None:
        if self._stopping:
            return
        now = time.monotonic()
        self._advance(now)
        judgement = self._monitor.judge(now)
        trouble = judgement.engine_trouble
        if trouble and trouble.state == "hung" and self._restarts.takes_failures:
            # Told to the log and to nobody else: liveness must not fail for a moment.
            self._narrator.tell_ranks(self._monitor.status(now))
            self._restart(Incident("hang", trouble.description, self._engines.is_stopped))
            return
        status = self._status(now)
        self._board.post(status, now)
        bulletin = self._monitor.bulletin(status, now)
        self._restarts.add_orders(bulletin, judgement)
        self._pool.publish(bulletin)
        self._narrator.tell(status)

    def _advance(self, now: float) -> None:
        lifecycle, pool = self._lifecycle, self._pool
        # SGLang's import takes every core, so it waits until the serving port is open.
        if lifecycle.phase == "loading" and self._engines.manager is None and pool.all_listening:
            try:
                self._engines.start()
            except OSError as error:
                self._fail(f"cannot start the request manager: {error}")
        has_warmed = lifecycle.phase == "warming" and pool.all_warm
        if has_warmed:
            lifecycle.enter("serving", now)
        if self._restarts.step(now) or has_warmed:
            assert self._manager_link is not None
            self._manager_link.send(reports.Warmed())
        self._monitor.look_at_workers(now)

    def _status(self, now: float) -> ServerStatus:
        status = self._monitor.status(now)
        self._restarts.describe(status.recovery, now)
        return status

    def _metrics(self) -> list[Metric]:
        monitor, pool = self._monitor, self._pool
        status, shm = monitor.status(time.monotonic()), self._describe_shm()
        own = own_metrics(status, monitor.evidence, pool, shm, monitor.dropped_log_lines)
        return own + recovery_metrics(self._restarts, pool)

    def _accept(self) -> Link:
        return Link(reports.ToSupervisor, self._on_message, self._worker_links.discard)

    def _on_message(self, link: Link, message: object) -> None:
        slot = self._pool.slot_of(link)
        match message:
            case reports.WorkerReport() if slot is not None:
                if self._pool.on_report(slot, message):
                    self._publish()
            case reports.Hello():
                self._on_hello(link, message.pid)
            case reports.Blame():
                self._restarts.on_blame(message)
            case reports.AbortHeld():
                self._pool.tell(message)
            case reports.Failure() if link in self._worker_links:
                self._on_worker_failure(slot, message.cause)
            case reports.AwaitingTurn():
                self._engines.on_awaiting_turn(link, message.group)
            case reports.Carryover():
                self._engines.carryover = message
            case _ if isinstance(message, reports.FromEngine):
                self._on_engine_message(link, message)

    def _on_engine_message(self, link: Link, message: reports.FromEngine) -> None:
        if not self._engines.is_current(message.group):
            if isinstance(message, reports.Failure):
                self._engines.on_others_failure(message)
            return
        match message:
            case reports.EngineReport():
                self._monitor.on_report(message)
            case reports.EngineProcess():
                self._on_engine_process(message)
            case reports.EngineLoaded():
                self._manager_link = link
                self._monitor.model = message.facts.model_info.get("served_model_name", "")
                self._lifecycle.enter("warming", time.monotonic())
                self._pool.gain_engine(message)
                self._publish()
            case reports.Failure() if self._restarts.takes_failures:
                self._restarts.explain(message.cause)
                self._restart(Incident("crash", message.cause, is_explained=True))
            case reports.Failure():
                self._fail(message.cause)

    def _on_worker_failure(self, slot: Slot | None, cause: str) -> None:
        if slot is not None:
            slot.failure = cause
        # Once the engine is up, one worker's failure must not end the requests of the others.
        if not self._lifecycle.engine_is_warm and not (slot and slot.is_attached):
            self._fail(f"the restart failed: {cause}" if self._lifecycle.outage else cause)

    def _on_hello(self, link: Link, pid: int) -> None:
        self._worker_links.add(link)
        now = time.monotonic()
        welcome = self._pool.welcome(
            link, pid, has_served=self._lifecycle.has_served, swept=self._swept
        )
        link.send(self._monitor.bulletin(self._status(now), now))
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
            self._pool.on_end(process)
            self._publish()
        elif self._settings.is_follower and self._lifecycle.phase == "draining":
            # Node 0 has finished, and has told every rank to exit.
            self._stopping = True
        elif self._stopping:
            return
        elif process.role == "standby":
            self._engines.lose_standby(process.describe_end())
        else:
            self._on_engine_death(process)

    def _on_engine_death(self, process: Process) -> None:
        self._engines.note_end(process)
        first = self._processes.first_cause(process)
        cause = first.describe_end()
        if self._restarts.takes_failures:
            was_signalled = first.exit_code is None or -first.exit_code in _SIGNALS_FROM_OUTSIDE
            self._restart(Incident("crash", cause, was_signalled))
            return
        if process.dp_rank is not None:
            self._monitor.dead_ranks[process.dp_rank] = cause
        asyncio.get_running_loop().call_later(_EXPLANATION_WAIT, self._fail, cause)

    def _restart(self, incident: Incident) -> None:
        async def last_look() -> None:
            await asyncio.sleep(_EXPLANATION_WAIT)
            await self._wait(lambda: not self._narrator.is_reading_stacks, _STACK_WAIT)
            self._monitor.forget_loads()

        if not self._stopping:
            self._restarts.begin(incident, last_look)
            self._publish()

    def _on_signal(self, number: int) -> None:
        if self._ending.is_set():
            self._second_signal = number
        self._begin_draining()

    def _begin_draining(self) -> None:
        """SIGHUP comes straight here: a terminal that closes may send it twice."""
        self._lifecycle.enter("draining", time.monotonic())
        self._publish()
        self._ending.set()

    def _fail(self, cause: str) -> None:
        if not self._stopping:
            self._lifecycle.fail(cause, time.monotonic())
            self._ending.set()
            self._publish()

    async def _drain(self) -> None:
        settings, lifecycle = self._settings, self._lifecycle
        if not lifecycle.has_served:
            return

        def cut_short() -> bool:
            return bool(lifecycle.failure) or self._stopping

        await self._wait(cut_short, settings.drain_delay)
        self._monitor.accepts_while_draining = False
        self._publish()

        def drained() -> bool:
            # A follower's schedulers serve node 0's streams, of which it knows nothing.
            return cut_short() or (self._pool.is_drained and not settings.is_follower)

        if not await self._wait(drained, settings.drain_timeout) and self._pool.in_flight:
            logger.warning("ending %d requests that have not finished", self._pool.in_flight)

    async def _stop(self) -> None:
        # A hung engine would not read the order to exit.
        is_live = self._monitor.judge(time.monotonic()).services["liveness"].serving
        self._stopping = True
        self._restarts.stop()
        self._pool.stop(self._lifecycle.failure or "the server has shut down")

        def none_left(role: str) -> bool:
            return all(process.role != role for process in self._processes.watched.values())

        await self._wait(lambda: none_left("worker"), _WORKER_GRACE)
        if self._manager_link is not None and is_live and self._pool.engine_is_loaded:
            self._manager_link.send(reports.Stop("the server has shut down"))
            await self._wait(lambda: none_left("scheduler"), _SCHEDULER_GRACE)

    async def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if self._second_signal is not None or time.monotonic() >= deadline:
                return False
            await asyncio.sleep(_POLL)
        return True
