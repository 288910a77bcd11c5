"""Admin calls. Each changes the wanted state, and returns once the engine has followed."""

import asyncio
import logging
import time
from collections.abc import Callable

import msgspec

from smg_grpc_servicer.control.catalog import BY_OPERATION
from smg_grpc_servicer.control.wanted import Order
from smg_grpc_servicer.errors import NEEDS_ONE_NODE, RequestError, cannot, invalid, quoted
from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.ipc import calls
from smg_grpc_servicer.ipc.answering import as_result
from smg_grpc_servicer.ipc.calls import AdminOperation, Operation, Result
from smg_grpc_servicer.logs.lines import set_level
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.supervisor.engine.reconciler import Reconciler
from smg_grpc_servicer.supervisor.engine.runs import Runs
from smg_grpc_servicer.supervisor.history import History
from smg_grpc_servicer.supervisor.pool import WorkerPool
from smg_grpc_servicer.tasks import Scope
from smg_grpc_servicer.waiting import wait_for

logger = logging.getLogger(__name__)


class Admin:
    def __init__(
        self,
        settings: Settings,
        lifecycle: Lifecycle,
        runs: Runs,
        pool: WorkerPool,
        history: History,
        restart: Callable[[], None],
        publish: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._lifecycle = lifecycle
        self._runs = runs
        self._wanted = runs.wanted
        self._pool = pool
        self._history = history
        self._restart = restart
        self._publish = publish
        self._scope = Scope()

    async def perform(self, operation: Operation) -> Result:
        """Raises RequestError. The call goes on if its caller leaves, or its patience ends."""
        if isinstance(operation, calls.ReadHistory):
            return Result(history=self._history.read().SerializeToString())
        if not isinstance(operation, AdminOperation):
            raise invalid(f"{type(operation).__name__} is not an admin call")
        task = self._scope.start(self._perform_and_record(operation))
        if isinstance(operation, calls.Control):
            patience = operation.longest_wait(self._budget(operation))
            if not (await asyncio.wait([task], timeout=patience))[0]:
                raise operation.overdue(patience)
        result = await asyncio.shield(task)
        if result.code:
            raise RequestError(result.code, result.message)
        return result

    def _budget(self, operation: calls.Control) -> float:
        return min(operation.budget, self._runs.limits.control)

    async def _perform_and_record(self, operation: AdminOperation) -> Result:
        summary = _summary(operation)
        logger.info("admin call: %s", summary)
        with self._history.during("control", summary) as event:
            result = await as_result(operation, self._perform(operation))
            if not result.success:
                event.reason = f"failed: {result.message}"
                logger.warning("%s failed: %s", summary, quoted(result.message))
            return result

    async def _perform(self, operation: AdminOperation) -> Result:
        if self._settings.is_follower and not isinstance(operation, calls.SetLogLevel):
            raise cannot("this node follows node 0, which takes the admin calls")
        wanted = self._wanted
        match operation:
            case calls.Cordon():
                return await self._cordon(operation)
            case calls.Uncordon():
                wanted.cordon = ""
                self._publish()
                return Result(message="uncordoned")
            case calls.RestartEngine():
                return await self._restart_engine()
            case calls.SetLogLevel():
                return await self._set_logging(operation)
            case calls.Pause():
                if not (checked := await self._warm_engine().ask(calls.Check(operation))).success:
                    return checked
                wanted.set_pause(operation.mode)
                return await self._once_settled(Result(message="paused"))
            case calls.Continue():
                wanted.end_pause(operation)
                return await self._once_settled(Result(message="generation goes on"))
            case calls.UpdateWeights():
                return await self._update(operation)
            case calls.LoadAdapter() | calls.UnloadAdapter():
                return await self._change_adapters(operation)
            case calls.StartProfile() | calls.StopProfile():
                return await self._warm_engine().ask(operation)

    def _warm_engine(self) -> Reconciler:
        reconciler = self._runs.reconciler
        if reconciler is None or not self._lifecycle.run.is_warm:
            raise RequestError("UNAVAILABLE", "the engine is starting")
        return reconciler

    async def _outcome(self, order: Order) -> Result:
        self._publish()
        await wait_for(lambda: order.outcome)
        assert order.outcome is not None
        return await self._once_settled(order.outcome)

    async def _once_settled(self, result: Result) -> Result:
        def is_settled() -> bool:
            # An engine that is yet to come starts no request before it has followed.
            reconciler = self._runs.reconciler
            return reconciler is None or reconciler.is_settled

        self._publish()
        await wait_for(is_settled)
        return result

    async def _update(self, update: calls.UpdateWeights) -> Result:
        engine = self._warm_engine()
        order = self._wanted.order_update(update, self._budget(update), time.monotonic())
        self._publish()
        self._wanted.on_checked(order, await engine.ask(calls.Check(update)))
        return await self._outcome(order)

    async def _change_adapters(self, change: calls.LoadAdapter | calls.UnloadAdapter) -> Result:
        self._warm_engine()
        wanted, facts = self._wanted, self._pool.facts
        # A scheduler would crash.
        if facts is None or not facts.has_lora:
            raise cannot("LoRA needs --enable-lora")
        if isinstance(change, calls.LoadAdapter):
            result = await self._outcome(wanted.order_load(change, facts.max_adapters))
        else:
            result = await self._outcome(wanted.order_unload(change))
        result.adapters = [each.adapter for each in wanted.adapters.values()]
        return result

    async def _cordon(self, cordon: calls.Cordon) -> Result:
        wanted, pool = self._wanted, self._pool
        wanted.set_cordon(cordon.reason, time.monotonic())
        self._publish()
        if not cordon.wait:
            return Result(message="cordoned")

        def is_over() -> bool:
            closed_at = wanted.cordoned_at + self._settings.drain_delay
            return not wanted.cordon or pool.is_empty_since(closed_at)

        if not await wait_for(is_over, cordon.wait):
            left = f"{pool.in_flight} requests are in flight after {cordon.wait:g} s"
            if not pool.in_flight:
                left = "new requests are still accepted, for the --drain-delay"
            raise RequestError("DEADLINE_EXCEEDED", f"cordoned, but {left}")
        if not wanted.cordon:
            raise cannot("the server was uncordoned before it was empty")
        # Or `status` could still show the last requests.
        self._publish()
        return Result(message="cordoned, and empty")

    async def _restart_engine(self) -> Result:
        lifecycle, facts = self._lifecycle, self._pool.facts
        if lifecycle.phase != "serving" or facts is None:
            raise cannot(f"the server is {lifecycle.phase}")
        if facts.nodes > 1:
            raise cannot(f"a restart in place {NEEDS_ONE_NODE}")
        began = time.monotonic()
        self._restart()

        await wait_for(lambda: lifecycle.run.state == "serving" or lifecycle.failure)
        if lifecycle.failure:
            raise RequestError("UNAVAILABLE", lifecycle.failure)
        message = f"the engine is back after {time.monotonic() - began:.1f} s"
        return await self._once_settled(Result(message=message))

    async def _set_logging(self, order: calls.SetLogLevel) -> Result:
        def has_followed() -> bool:
            actual, logging_now = self._runs.actual, self._wanted.logging
            if actual is None or logging_now is None:
                return True
            return actual.log_level == logging_now.log_level

        if order.log_level:
            set_level(order.log_level)
        # A follower's schedulers take their level from node 0.
        if not self._settings.is_follower:
            self._wanted.set_logging(order)
            self._publish()
            await wait_for(has_followed)
        return Result(message="the logging is set")


def _summary(operation: AdminOperation) -> str:
    """The command, and each field that is not at its default."""
    words = [BY_OPERATION[type(operation)].command]
    for field in msgspec.structs.fields(operation):
        if (value := getattr(operation, field.name)) != field.default or field.name == "mode":
            words.append(f"{field.name}={msgspec.json.encode(value).decode()}")
    return " ".join(words)
