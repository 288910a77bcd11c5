"""Brings one engine to the wanted state, and keeps it there. It ends with that engine's run."""

import asyncio
import logging
from collections.abc import Callable

from smg_grpc_servicer.control import steps
from smg_grpc_servicer.control.wanted import Wanted
from smg_grpc_servicer.errors import FatalError, quoted
from smg_grpc_servicer.health.engine_run import EngineRun
from smg_grpc_servicer.ipc import calls
from smg_grpc_servicer.ipc.calls import Operation, Result, Step
from smg_grpc_servicer.ipc.files import Files
from smg_grpc_servicer.ipc.manager_client import ManagerClient
from smg_grpc_servicer.ipc.reports import AbortInWorkers, EngineLoaded
from smg_grpc_servicer.supervisor.pool import WorkerPool
from smg_grpc_servicer.tasks import Scope
from smg_grpc_servicer.waiting import wait_for

logger = logging.getLogger(__name__)

_LOOK_FOR_FILES_EVERY = 1.0
# A worker that takes longer is frozen, and about to be replaced.
_WORKERS_PATIENCE = 5.0


class Reconciler:
    def __init__(
        self,
        run: EngineRun,
        wanted: Wanted,
        loaded: EngineLoaded,
        pool: WorkerPool,
        on_change: Callable[[], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._run = run
        self._wanted = wanted
        self._pool = pool
        self._on_change = on_change
        self._link_is_lost = asyncio.Event()
        self._manager = ManagerClient(on_close=self._link_is_lost.set)
        self._scope = Scope(on_failure)
        self._calls_under_way = 0
        self.actual = wanted.meet(loaded)
        # What the wanted weights' folder has in their place.
        self._found = Files()

    @property
    def is_settled(self) -> bool:
        return steps.is_settled(self._run, self._wanted, self.actual)

    @property
    def is_in_an_admin_call(self) -> bool:
        return bool(self._calls_under_way) or any(order for _, order in self.actual.busy.values())

    @property
    def files_to_hash(self) -> list[Files]:
        under_way = (step for step, _ in self.actual.busy.values())
        loading = [step.files for step in under_way if isinstance(step, calls.LoadWeights)]
        return [*loading, self._found]

    def start(self, manager_socket: str, patience: float) -> None:
        self._scope.start(self._keep_the_link(manager_socket, patience))
        self._scope.start(self._look_for_lost_files())

    def step(self) -> None:
        self.actual.held = self._pool.held
        while self._manager.connected and (
            step := steps.begin_next_step(self._run, self._wanted, self.actual)
        ):
            self._scope.start(self._take(step))

    async def ask(self, operation: Operation) -> Result:
        """For the part of an admin call that changes nothing that is wanted."""
        self._calls_under_way += 1
        try:
            return await self._manager.ask(operation)
        finally:
            self._calls_under_way -= 1

    def close(self, cause: str) -> None:
        self._scope.close()
        self._manager.close()
        steps.end_run(self._wanted, self.actual, cause)

    async def _keep_the_link(self, path: str, patience: float) -> None:
        if await self._manager.connect(path, patience):
            self._on_change()
            await self._link_is_lost.wait()
            # If the request manager has died, its end is about to be seen, with a better cause.
            await asyncio.sleep(patience)
        raise FatalError("the supervisor has lost its link to the request manager")

    async def _take(self, step: Step) -> None:
        result = await self._manager.ask(step)
        if not self._manager.connected:
            return
        if isinstance(step, calls.AbortBegun):
            self._pool.tell(AbortInWorkers(None))
            await wait_for(lambda: not self._pool.held, _WORKERS_PATIENCE)
        if isinstance(step, calls.LoadAdapter) and not (result.success or self._run.is_warm):
            logger.error("adapter %s is lost: %s", quoted(step.lora_name), quoted(result.message))
        steps.end_step(self._wanted, self.actual, step, result)
        self._on_change()

    async def _look_for_lost_files(self) -> None:
        wanted, actual = self._wanted, self.actual
        while True:
            await asyncio.sleep(_LOOK_FOR_FILES_EVERY)
            if actual.lacks_files and wanted.weights:
                result = await self._manager.ask(calls.Survey(wanted.weights.files.folder))
                self._found = result.files or Files()
                actual.lacks_files &= not wanted.recognize(self._found)
