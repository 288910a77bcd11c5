"""One worker's life: join the server, open the port, warm up, serve until told to stop."""

import asyncio
import functools
import os
import signal
from typing import Any, NoReturn

import grpc

from smg_grpc_servicer.errors import FatalError, RequestError
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.calls import Identify
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.link import Link, connect
from smg_grpc_servicer.ipc.reports import (
    Bulletin,
    EngineLoaded,
    Failure,
    FromSupervisor,
    Hello,
    Stop,
    Welcome,
    WorkerReport,
)
from smg_grpc_servicer.limits.message_size import received_bytes
from smg_grpc_servicer.logs import configure_logging, dropped_log_lines
from smg_grpc_servicer.proto.status_pb2 import ServerStatus
from smg_grpc_servicer.rpc.auth import KeyCheck
from smg_grpc_servicer.rpc.board import Board
from smg_grpc_servicer.rpc.health_service import HealthService
from smg_grpc_servicer.rpc.server import build_server
from smg_grpc_servicer.rpc.status_service import StatusService
from smg_grpc_servicer.rpc.tls import Credentials
from smg_grpc_servicer.shm.describe import describe_shm
from smg_grpc_servicer.shm.names import image_segment_prefix, owner_key, warmup_lock_name
from smg_grpc_servicer.stats import Tally
from smg_grpc_servicer.worker.corks import Corks
from smg_grpc_servicer.worker.inference import Inference
from smg_grpc_servicer.worker.scheduler_service import SchedulerService
from smg_grpc_servicer.worker.streams import Streams
from smg_grpc_servicer.worker.tuning import HeapTrimmer, new_threads_do_not_preempt
from smg_grpc_servicer.worker.warmup import WarmupRunner
from smg_grpc_servicer.worker.warmup_plan import feature_steps, plan_steps

# Time for the last statuses to reach their clients.
_STOP_GRACE = 0.5
_FOR_EVER = 1e9
_LEFT = "the worker was told to exit"


class Worker:
    def __init__(self, instance: Instance, supervisor_pid: int) -> None:
        settings = self._settings = instance.settings
        self._instance = instance
        self._supervisor_pid = supervisor_pid
        self._tally = Tally()
        self._heap = HeapTrimmer()
        self._board = Board(stale_after=settings.stall_timeout)
        corks = Corks(settings.port)
        self._streams = Streams(self._tally, corks, settings.max_output_mib << 20)
        self._service = SchedulerService(settings, self._board, self._streams.manager, corks)
        self._warmup = WarmupRunner(settings, self._report)
        self._server: grpc.aio.Server | None = None
        self._message_limit = 0
        # The server that answered while the model loaded, if another has taken its place.
        self._earlier: tuple[grpc.aio.Server, asyncio.Task[None]] | None = None
        self._leaving: asyncio.Task[None] | None = None
        self._link = Link(
            FromSupervisor, self._on_message, lambda link: self._stop("the supervisor is gone")
        )
        loop = asyncio.get_running_loop()
        self._welcome: asyncio.Future[Welcome] = loop.create_future()
        self._facts: asyncio.Future[EngineFacts] = loop.create_future()
        self._stopped: asyncio.Future[str] = loop.create_future()

    async def run(self) -> str:
        """Return the failure that the supervisor was told of, if there was one."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._leave)
        try:
            await connect(self._instance.supervisor_socket, self._link)
        except OSError as error:
            raise FatalError(f"cannot reach {self._instance.supervisor_socket}: {error}") from None
        self._link.send(Hello(os.getpid()))
        starting = asyncio.create_task(self._start())
        either: list[asyncio.Future[Any]] = [starting, self._stopped]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        try:
            if starting.done():
                starting.result()
            reason = await self._stopped
            starting.cancel()
            self._streams.fail_all(RequestError("UNAVAILABLE", reason))
        except FatalError as error:
            self._link.send(Failure(str(error)))
            return str(error)
        finally:
            if self._earlier is not None:
                await self._earlier[0].stop(None)
            if self._server is not None:
                await self._server.stop(_STOP_GRACE)
        return ""

    async def _start(self) -> None:
        welcome = await self._welcome
        configure_logging(f"worker {welcome.number}", self._settings.log_level)
        listen = functools.partial(self._listen, welcome)
        if not welcome.listen_when_warm:
            await listen()
        facts = await self._facts
        if not welcome.listen_when_warm:
            await listen()
        prefix = image_segment_prefix(self._instance.id, os.getpid())
        try:
            await self._streams.manager.connect(self._instance.manager_socket)
        except OSError:
            await self._fail_for_want_of_a_manager()
        self._streams.manager.send(Identify(prefix))
        inference = Inference(facts, self._settings, self._streams, self._tally, prefix)
        self._service.inference = inference
        lock = os.path.join(
            self._instance.temp_dir, warmup_lock_name(owner_key(self._supervisor_pid))
        )
        steps = plan_steps(facts, self._settings, engine_shapes=welcome.warm_engine_shapes)
        if welcome.warm_engine_shapes:
            steps += feature_steps(facts, self._settings)
        await self._warmup.run(inference, steps, lock if welcome.take_warmup_lock else None, listen)
        await self._streams.manager_gone.wait()
        await self._fail_for_want_of_a_manager()

    async def _fail_for_want_of_a_manager(self) -> NoReturn:
        # If the manager has died, the supervisor is about to stop us, and knows the cause.
        await asyncio.sleep(_STOP_GRACE)
        raise FatalError("it has lost its link to the request manager")

    async def _listen(self, welcome: Welcome) -> None:
        """Open the port, or open it anew: gRPC cannot change a limit that depends on the model."""
        settings = self._settings
        limit = received_bytes(self._facts.result() if self._facts.done() else None, settings)
        if limit == self._message_limit:
            return
        shm = functools.partial(
            describe_shm, self._instance.id, self._supervisor_pid, welcome.segments_swept
        )
        has_keys = settings.api_key or settings.admin_api_key
        with new_threads_do_not_preempt():
            server = build_server(
                [self._service, HealthService(self._board), StatusService(self._board, shm)],
                [
                    ("grpc.so_reuseport", 1),
                    ("grpc.max_receive_message_length", limit),
                ],
                lambda service: self._count if service is self._service else None,
                [KeyCheck(settings, self._count)] if has_keys else [],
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
            self._earlier = (self._server, asyncio.create_task(self._server.stop(_FOR_EVER)))
        self._server, self._message_limit = server, limit
        self._report()

    def _count(self, method: str, code: str) -> None:
        self._tally.stats.count_rpc(method, code)

    def _on_message(self, link: Link, message: Welcome | EngineLoaded | Bulletin | Stop) -> None:
        match message:
            case Bulletin():
                self._service.bulletin = message
                self._board.post(ServerStatus.FromString(message.status), message.sent_at)
                self._report()
                self._heap.trim_if_grown()
                if self._leaving and (self._leaving.done() or not self._in_flight()):
                    self._stop(_LEFT)
            case Welcome():
                self._welcome.set_result(message)
            case EngineLoaded():
                self._facts.set_result(message.facts)
            case Stop():
                self._stop(message.reason)

    def _report(self) -> None:
        self._link.send(
            WorkerReport(
                listening=self._server is not None and self._leaving is None,
                accepting=not self._service.bulletin.refusal,
                in_flight=self._in_flight(),
                warmup=self._warmup.progress(),
                stats=self._tally.take(),
                dropped_log_lines=dropped_log_lines(),
                prefill_pending_tokens=self._streams.prefill_pending_tokens(),
                has_streams=self._streams.has_streams(),
            )
        )

    def _in_flight(self) -> int:
        return self._service.inference.in_flight if self._service.inference else 0

    def _leave(self) -> None:
        """A signal to this worker alone: close its port, and let its streams finish."""
        if self._server is None or self._leaving is not None:
            self._stop(_LEFT)
        else:
            self._leaving = asyncio.create_task(self._server.stop(self._settings.drain_timeout))

    def _stop(self, reason: str) -> None:
        if not self._stopped.done():
            self._stopped.set_result(reason)
