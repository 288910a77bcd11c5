"""The supervisor's part in admin calls. It keeps what they have set, since it outlives the rest."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

import msgspec

from smg_grpc_servicer.control.catalog import BY_OPERATION
from smg_grpc_servicer.errors import NEEDS_ONE_NODE, RequestError, cannot, invalid, quoted
from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc import calls
from smg_grpc_servicer.ipc.calls import AdminOperation, Operation, Result
from smg_grpc_servicer.ipc.manager_client import call_once
from smg_grpc_servicer.ipc.reports import Bulletin, Steered
from smg_grpc_servicer.logs import set_level
from smg_grpc_servicer.proto.status_pb2 import ServerStatus
from smg_grpc_servicer.supervisor.history import History
from smg_grpc_servicer.supervisor.pool import WorkerPool
from smg_grpc_servicer.waiting import wait_for

logger = logging.getLogger(__name__)


class Admin:
    def __init__(
        self,
        instance: Instance,
        lifecycle: Lifecycle,
        pool: WorkerPool,
        history: History,
        restart: Callable[[], None],
        publish: Callable[[], None],
    ) -> None:
        self._instance = instance
        self._settings = instance.settings
        self._lifecycle = lifecycle
        self._pool = pool
        self._history = history
        self._restart = restart
        self._publish = publish
        # Empty, or the reason that readiness gives.
        self._cordon = ""
        self._cordoned_at = 0.0
        self._steered = Steered()
        # The fields that have been set since the start.
        self._logging: calls.SetLogLevel | None = None
        self._tasks: set[asyncio.Task[object]] = set()

    async def perform(self, operation: Operation) -> Result:
        """Raises RequestError. The call goes on if its caller leaves."""
        if isinstance(operation, calls.ReadHistory):
            return Result(history=self._history.read().SerializeToString())
        if not isinstance(operation, AdminOperation):
            raise invalid(f"{type(operation).__name__} is not an admin call")
        task = asyncio.create_task(self._perform_and_record(operation))
        self._keep(task)
        result = await asyncio.shield(task)
        if result.code:
            raise RequestError(result.code, result.message)
        return result

    def on_steered(self, steered: Steered) -> None:
        self._steered = steered
        self._on_change()

    def on_engine_loaded(self) -> None:
        async def set_its_level(order: calls.SetLogLevel) -> None:
            with contextlib.suppress(RequestError):
                await call_once(self._instance.manager_socket, order)

        if self._logging and self._logging.log_level:
            self._keep(asyncio.create_task(set_its_level(self._logging)))

    def describe(self, status: ServerStatus) -> None:
        status.cordoned, status.paused = bool(self._cordon), self._steered.pause
        status.admin_socket = self._instance.admin_socket
        status.weight_version = self._model_info().get("weight_version", status.weight_version)

    def add_orders(self, bulletin: Bulletin) -> None:
        bulletin.model_info, bulletin.logging = self._model_info(), self._logging
        bulletin.refusal = bulletin.refusal or self._steered.damage
        if bulletin.sent_at >= self._cordoned_at + self._settings.drain_delay:
            bulletin.refusal = bulletin.refusal or self._cordon

    def _model_info(self) -> dict[str, str]:
        weights = self._steered.weights
        fields = {"model_path": weights.model_path} if weights else {}
        if weights and weights.weight_version:
            fields["weight_version"] = weights.weight_version
        return fields

    def _on_change(self) -> None:
        pause = self._steered.pause and f"generation is paused ({self._steered.pause})"
        self._lifecycle.set_aside = [
            each for each in (self._steered.damage, self._cordon, pause) if each
        ]
        self._publish()

    def _keep(self, task: asyncio.Task[object]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _perform_and_record(self, operation: AdminOperation) -> Result:
        summary = _summary(operation)
        logger.info("admin call: %s", summary)
        with self._history.during("control", summary) as event:
            try:
                result = await self._perform(operation)
            except RequestError as error:
                result = Result(success=False, code=error.code, message=error.message)
            if not result.success:
                event.reason = f"failed: {result.message}"
                logger.warning("%s failed: %s", summary, quoted(result.message))
            return result

    async def _perform(self, operation: AdminOperation) -> Result:
        if self._settings.is_follower and not isinstance(operation, calls.SetLogLevel):
            raise cannot("this node follows node 0, which takes the admin calls")
        match operation:
            case calls.Cordon():
                return await self._set_cordon(operation)
            case calls.Uncordon():
                self._cordon = ""
                self._on_change()
                return Result(message="uncordoned")
            case calls.RestartEngine():
                return await self._restart_engine()
            case calls.SetLogLevel():
                return await self._set_logging(operation)
        # Held requests are on their way back, and would slip past a pause or an update.
        is_paused_anyway = self._steered.pause and not isinstance(operation, calls.Pause)
        if not self._lifecycle.engine_is_warm or (self._lifecycle.outage and not is_paused_anyway):
            raise RequestError("UNAVAILABLE", "the engine is starting")
        return await call_once(self._instance.manager_socket, operation)

    async def _set_cordon(self, cordon: calls.Cordon) -> Result:
        if not self._cordon:
            self._cordoned_at = time.monotonic()
        if cordon.reason or not self._cordon:
            self._cordon = f"cordoned: {cordon.reason}" if cordon.reason else "cordoned"
        self._on_change()
        if not cordon.wait:
            return Result(message="cordoned")
        if not await wait_for(lambda: self._pool.is_drained or not self._cordon, cordon.wait):
            left = f"{self._pool.in_flight} requests are in flight after {cordon.wait:g} s"
            if not self._pool.in_flight:
                left = "new requests are still accepted, for the --drain-delay"
            raise RequestError("DEADLINE_EXCEEDED", f"cordoned, but {left}")
        if not self._cordon:
            raise cannot("the server was uncordoned before it was empty")
        return Result(message="cordoned, and empty")

    async def _restart_engine(self) -> Result:
        lifecycle, facts = self._lifecycle, self._pool.facts
        if lifecycle.phase != "serving" or facts is None:
            raise cannot(f"the server is {lifecycle.phase}")
        if facts.nodes > 1:
            raise cannot(f"a restart in place {NEEDS_ONE_NODE}")
        began = time.monotonic()
        self._restart()

        def is_over() -> bool:
            # Trials of suspects would wait for the end of a pause.
            is_back = lifecycle.engine_is_warm if self._steered.pause else not lifecycle.outage
            return is_back or bool(lifecycle.failure)

        await wait_for(is_over)
        if lifecycle.failure:
            raise RequestError("UNAVAILABLE", lifecycle.failure)
        return Result(message=f"the engine is back after {time.monotonic() - began:.1f} s")

    async def _set_logging(self, order: calls.SetLogLevel) -> Result:
        given = {
            key: value for key, value in msgspec.structs.asdict(order).items() if value is not None
        }
        self._logging = msgspec.structs.replace(self._logging or order, **given)
        self._publish()
        if order.log_level:
            set_level(order.log_level)
            if self._pool.engine_is_loaded and not self._settings.is_follower:
                await call_once(self._instance.manager_socket, order)
        return Result(message="the logging is set")


def _summary(operation: AdminOperation) -> str:
    """The command, and each field that is not at its default."""
    words = [BY_OPERATION[type(operation)].command]
    for field in msgspec.structs.fields(operation):
        if (value := getattr(operation, field.name)) != field.default or field.name == "mode":
            words.append(f"{field.name}={msgspec.json.encode(value).decode()}")
    return " ".join(words)
