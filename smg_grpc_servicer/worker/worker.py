"""One worker's life: join the server, open the port, warm up, serve until told to stop."""

import asyncio
import functools
import os
import signal
from dataclasses import dataclass
from typing import NoReturn

import grpc

from smg_grpc_servicer.control.service import AdminService
from smg_grpc_servicer.descriptors import most_connections
from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.calls import Identify
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.link import Link, connect
from smg_grpc_servicer.ipc.manager_client import call_once
from smg_grpc_servicer.ipc.reports import (
    AbortInWorkers,
    Bulletin,
    EngineLost,
    EngineRestored,
    FromSupervisor,
    Hello,
    Stop,
    Warmup,
    Welcome,
    WorkerFailure,
    WorkerReport,
)
from smg_grpc_servicer.limits.message_size import received_bytes
from smg_grpc_servicer.logs.lines import configure_logging, set_level
from smg_grpc_servicer.logs.outlet import dropped_log_lines
from smg_grpc_servicer.outcomes import Patience
from smg_grpc_servicer.proto.status_pb2 import ServerStatus
from smg_grpc_servicer.rpc.auth import guards
from smg_grpc_servicer.rpc.board import Board
from smg_grpc_servicer.rpc.health_service import HealthService
from smg_grpc_servicer.rpc.server import build_server
from smg_grpc_servicer.rpc.status_service import StatusService
from smg_grpc_servicer.rpc.tls import Credentials
from smg_grpc_servicer.rpc.tuning import HeapTrimmer, new_threads_do_not_preempt
from smg_grpc_servicer.shm.describe import describe_shm
from smg_grpc_servicer.shm.names import image_segment_prefix
from smg_grpc_servicer.signals import ENDING_SIGNALS
from smg_grpc_servicer.stats import Tally
from smg_grpc_servicer.tasks import Scope
from smg_grpc_servicer.waiting import wait_for
from smg_grpc_servicer.worker.corks import Corks
from smg_grpc_servicer.worker.eager_writer import try_eager_writes
from smg_grpc_servicer.worker.requests.front_end_meter import FrontEndMeter
from smg_grpc_servicer.worker.requests.held import Held
from smg_grpc_servicer.worker.requests.holder import Holder
from smg_grpc_servicer.worker.requests.inference import Inference
from smg_grpc_servicer.worker.requests.meter import Meter
from smg_grpc_servicer.worker.requests.streams import Streams
from smg_grpc_servicer.worker.requests.visits import Visits
from smg_grpc_servicer.worker.scheduler_service import SchedulerService
from smg_grpc_servicer.worker.streams_service import StreamsService
from smg_grpc_servicer.worker.warmup import WarmupRunner
from smg_grpc_servicer.worker.warmup_plan import feature_steps, plan_steps

# Time for the last statuses to reach their clients.
_STOP_GRACE = 0.5
_FOR_EVER = 1e9
# Stall timeouts for which a client that does not read may hold up a drain.
_UNREAD_STALLS = 3
# Seconds in which the supervisor says that a signal has reached it too.
_SIGNAL_SPREAD = 0.5
_LEFT = Stop("the worker was told to exit", is_orderly=True)


@dataclass
class _Run:
    """All that this worker does with one run of the engine."""

    number: int
    facts: EngineFacts
    warmup: WarmupRunner
    scope: Scope


class Worker:
    def __init__(self, instance: Instance, supervisor_pid: int) -> None:
        settings = self._settings = instance.settings
        self._instance = instance
        self._supervisor_pid = supervisor_pid
        self._tally = Tally(settings.latency_buckets)
        self._heap = HeapTrimmer()
        self._board = Board(stale_after=settings.stall_timeout)
        corks = Corks(settings.port)
        meter = Meter(self._tally, Patience(settings.stall_timeout).long_gap)
        self._streams = Streams(meter, corks, settings.max_output_mib << 20)
        self._visits = Visits(settings, self._streams)
        self._link = Link(
            FromSupervisor,
            self._on_message,
            lambda link: self._stop(Stop("the supervisor is gone")),
        )
        self._ask_supervisor = functools.partial(call_once, instance.admin_socket)
        self._service = SchedulerService(
            settings,
            self._board,
            self._streams.manager,
            corks,
            self._visits,
            self._link.send,
            self._ask_supervisor,
        )
        self._moves = StreamsService(self._service, self._board, self._streams.manager, corks)
        self._holder: Holder | None = None
        self._server: grpc.aio.Server | None = None
        self._message_limit = 0
        # The server that answered while the model loaded, if another has taken its place.
        self._earlier: tuple[grpc.aio.Server, asyncio.Task[None]] | None = None
        self._leaving: asyncio.Task[None] | None = None
        loop = asyncio.get_running_loop()
        self._welcome: asyncio.Future[Welcome] = loop.create_future()
        # Of the newest engine that has loaded.
        self._facts: EngineFacts | None = None
        self._run: _Run | None = None
        self._lost_run: int | None = None
        self._was_told_to_stop = False
        # Why it was told to stop, or the error that ends it.
        self._stopped: asyncio.Future[Stop] = loop.create_future()
        self._scope = Scope(self._fail)
        self._joining = self._scope.start(self._join())

    async def run(self) -> str:
        """Return the failure that the supervisor was told of, if there was one."""
        loop = asyncio.get_running_loop()
        for number in ENDING_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                loop.add_signal_handler(number, loop.call_later, _SIGNAL_SPREAD, self._leave)
        try:
            await connect(self._instance.supervisor_socket, self._link)
        except OSError as error:
            raise FatalError(f"cannot reach {self._instance.supervisor_socket}: {error}") from None
        self._link.send(Hello(os.getpid(), self._visits.ledger.path))
        try:
            order = await self._stopped
            self._end_calls(order)
        except FatalError as error:
            self._link.send(WorkerFailure(str(error)))
            self._end_calls(Stop(str(error)))
            # A supervisor whose write fails, since we are gone, reads no more of our link.
            await wait_for(lambda: self._was_told_to_stop, self._settings.stall_timeout)
            return str(error)
        finally:
            self._joining.cancel()
            if self._run is not None:
                self._run.scope.close()
            self._report()
            if self._earlier is not None:
                await self._earlier[0].stop(None)
            if self._server is not None:
                await self._server.stop(_STOP_GRACE)
            self._report()
            self._visits.close()
        return ""

    def _end_calls(self, order: Stop) -> None:
        self._visits.closing_reason = order.reason
        self._streams.fail_all(order.reason, is_orderly=order.is_orderly)

    async def _join(self) -> Welcome:
        welcome = await self._welcome
        name = self._visits.log.lines.process = f"worker {welcome.number}"
        configure_logging(name, self._settings.log_level, self._settings.log_format)
        self._streams.serial = welcome.serial
        if not welcome.listen_when_warm:
            await self._listen(welcome)
        return welcome

    async def _attend(self, run: _Run) -> NoReturn:
        """Connect to an engine, warm up, and raise FatalError if the link breaks."""
        welcome = await asyncio.shield(self._joining)
        self._facts = run.facts
        if not welcome.listen_when_warm:
            await asyncio.shield(self._listen(welcome))
        streams = self._streams
        streams.manager_gone.clear()
        socket, patience = self._instance.manager_socket, self._settings.stall_timeout
        if not await streams.manager.connect(socket, patience):
            await self._fail_for_want_of_a_manager(run)
        streams.run = run.number
        prefix = image_segment_prefix(self._instance.id, os.getpid())
        streams.manager.send(Identify(prefix, welcome.serial))
        inference = self._service.inference or self._make_inference(run.facts, prefix)
        inference.facts = run.facts
        try:
            await self._warm_up(run, welcome, inference)
        except FatalError:
            if streams.manager.connected:
                raise
        await streams.manager_gone.wait()
        await self._fail_for_want_of_a_manager(run)

    def _make_inference(self, facts: EngineFacts, segment_prefix: str) -> Inference:
        settings, streams, tally = self._settings, self._streams, self._tally
        inference = Inference(facts, settings, streams, tally, segment_prefix)
        self._service.inference = inference
        if settings.enable_metrics:
            streams.meter.front_end = FrontEndMeter(facts, tally)
        if facts.tracing is not None:
            from smg_grpc_servicer.worker.requests.spans import Tracer

            self._visits.tracer = Tracer(facts.tracing, facts.model_info["served_model_name"])
        self._holder = Holder(settings, streams, inference, tally, self._link.send, self._report)
        return inference

    async def _warm_up(self, run: _Run, welcome: Welcome, inference: Inference) -> None:
        facts, settings = run.facts, self._settings
        is_first = welcome.number == 0 if self._lost_run is not None else welcome.warm_engine_shapes
        steps = plan_steps(facts, settings, engine_shapes=is_first)
        if is_first:
            steps += feature_steps(facts, settings)
        lock = self._service.bulletin.warmup_lock
        await run.warmup.run(inference, steps, lock, lambda: asyncio.shield(self._listen(welcome)))

    async def _fail_for_want_of_a_manager(self, run: _Run) -> NoReturn:
        # If the manager has died, the supervisor is about to say so, and knows the cause. A
        # process that held a GPU can close its sockets well before it is seen to end.
        restarts = self._settings.restarts_allowed(run.facts.nodes)
        await asyncio.sleep(self._settings.stall_timeout if restarts else _STOP_GRACE)
        raise FatalError("it has lost its link to the request manager")

    async def _listen(self, welcome: Welcome) -> None:
        """Open the port, or open it anew: gRPC cannot change a limit that depends on the model."""
        settings = self._settings
        limit = received_bytes(self._facts, settings)
        if limit == self._message_limit:
            return
        shm = functools.partial(
            describe_shm, self._instance.id, self._supervisor_pid, welcome.segments_swept
        )
        ask_supervisor = self._ask_supervisor
        status = StatusService(self._board, shm, ask_supervisor)
        counted = (self._service, self._moves)
        with new_threads_do_not_preempt():
            server = build_server(
                [*counted, HealthService(self._board), status, AdminService(ask_supervisor)],
                [
                    ("grpc.so_reuseport", 1),
                    ("grpc.max_receive_message_length", limit),
                    ("grpc.max_allowed_incoming_connections", most_connections()),
                ],
                lambda service: self._count if service in counted else None,
                **guards(settings, self._count),
            )
        address = settings.address(settings.port)
        try:
            if settings.ssl_certfile:
                server.add_secure_port(address, Credentials(settings).for_server)
            else:
                server.add_insecure_port(address)
        except RuntimeError:
            raise FatalError(f"cannot listen on {address} (--port)") from None
        await server.start()
        if self._server is not None:
            # Its clients reconnect for their next call, and the streams that it has go on.
            self._earlier = (self._server, self._scope.start(self._server.stop(_FOR_EVER)))
        self._server, self._message_limit = server, limit
        self._report()
        await try_eager_writes()

    def _count(self, method: str, code: str, was_read: bool) -> None:
        self._tally.stats.count_rpc(method, code)
        if not was_read:
            self._visits.count_unread(method, code)

    def _on_message(self, link: Link, message: object) -> None:
        match message:
            case Bulletin():
                self._on_bulletin(message)
            case Welcome():
                self._welcome.set_result(message)
            case EngineRestored():
                warmup = WarmupRunner(self._settings, message.warmup_timeout, self._report)
                self._run = _Run(message.run, message.facts, warmup, Scope(self._fail))
                self._run.scope.start(self._attend(self._run))
            case EngineLost():
                self._on_engine_lost(message)
            case AbortInWorkers():
                self._streams.abort(message.caller_id)
                self._report()
            case Stop():
                self._stop(message)

    def _on_bulletin(self, bulletin: Bulletin) -> None:
        self._service.bulletin, self._visits.engine_is_stuck = bulletin, bulletin.is_stuck
        self._board.post(ServerStatus.FromString(bulletin.status), bulletin.sent_at)
        if (logging := bulletin.logging) is not None:
            set_level(logging.log_level or self._settings.log_level)
            self._visits.log.change(logging)
        if not bulletin.refusal and self._streams.manager.connected:
            self._streams.lost = 0
        if bulletin.is_gated and self._run is not None:
            self._run.warmup.cut_short()
        if self._holder is not None and self._service.inference is not None:
            self._service.inference.quarantined = bulletin.quarantined
            scope = self._run.scope if self._run else None
            self._holder.on_bulletin(bulletin, scope, self._welcome.result().number)
        if bulletin.is_draining or self._leaving:
            self._streams.unread.end_for_a_drain(_UNREAD_STALLS * self._settings.stall_timeout)
        self._report()
        self._heap.trim_if_grown()
        if self._leaving and (self._leaving.done() or not self._in_flight()):
            self._stop(_LEFT)

    def _on_engine_lost(self, loss: EngineLost) -> None:
        if self._run is not None:
            self._run.scope.close()
        self._run, self._lost_run = None, loss.run
        if self._holder is not None:
            self._holder.on_engine_lost(loss)
        self._streams.manager.close()
        self._report()

    def _report(self) -> None:
        held = self._service.inference.held if self._service.inference else Held(0)
        self._link.send(
            WorkerReport(
                listening=self._server is not None and self._leaving is None,
                bulletin_at=self._service.bulletin.sent_at,
                in_flight=self._in_flight(),
                warmup=self._run.warmup.progress() if self._run else Warmup(),
                stats=self._tally.take(),
                outcomes=self._visits.ledger.counts,
                dropped_log_lines=dropped_log_lines(),
                prefill_pending_tokens=self._streams.prefill_pending_tokens(),
                has_streams=self._streams.has_streams(),
                unfinished=self._streams.unfinished,
                oldest_at=self._streams.oldest_at(),
                lost=self._streams.lost,
                run=self._run.number if self._run else None,
                held=held.begun,
                untried=self._holder.trials.untried if self._holder else 0,
                queued=held.queued,
                queued_samples=held.queued_samples,
                lost_run=self._lost_run,
            )
        )

    def _in_flight(self) -> int:
        return self._service.inference.in_flight if self._service.inference else 0

    def _leave(self) -> None:
        """A signal to this worker alone: close its port, and let its streams finish."""
        if self._welcome.done() and self._service.bulletin.is_draining:
            return
        if self._server is None or self._leaving is not None:
            self._stop(_LEFT)
        else:
            self._leaving = self._scope.start(self._close_port(self._server))

    async def _close_port(self, server: grpc.aio.Server) -> None:
        """Returns at the drain's deadline. We then end the calls that are left, and not gRPC."""
        await asyncio.wait(
            [self._scope.start(server.stop(_FOR_EVER))], timeout=self._settings.drain_timeout
        )

    def _fail(self, error: BaseException) -> None:
        if not self._stopped.done():
            self._stopped.set_exception(error)

    def _stop(self, order: Stop) -> None:
        self._was_told_to_stop = True
        if not self._stopped.done():
            self._stopped.set_result(order)
