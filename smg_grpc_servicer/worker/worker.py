"""One worker's life: join the server, open the port, warm up, serve until told to stop."""

import asyncio
import contextlib
import functools
import os
import signal
from typing import Any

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
from smg_grpc_servicer.logs import configure_logging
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
        prefix = image_segment_prefix(self._instance.id, os.getpid())
        # If the manager has just died, the supervisor is about to say so.
        with contextlib.suppress(OSError):
            await self._streams.manager.connect(self._instance.manager_socket)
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

    async def _listen(self, welcome: Welcome) -> None:
        if self._server is not None:
            return
        settings = self._settings
        shm = functools.partial(
            describe_shm, self._instance.id, self._supervisor_pid, welcome.segments_swept
        )
        has_keys = settings.api_key or settings.admin_api_key
        with new_threads_do_not_preempt():
            server = build_server(
                [self._service, HealthService(self._board), StatusService(self._board, shm)],
                [
                    ("grpc.so_reuseport", 1),
                    ("grpc.max_receive_message_length", settings.max_message_mib << 20),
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
        self._server = server
        self._report()

    def _count(self, method: str, code: str) -> None:
        self._tally.stats.count_rpc(method, code)

    def _on_message(self, link: Link, message: Welcome | EngineLoaded | Bulletin | Stop) -> None:
        match message:
            case Bulletin():
                self._service.bulletin = message
                self._board.post(ServerStatus.FromString(message.status), message.sent_at)
                self._report()
                if not self._in_flight():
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
