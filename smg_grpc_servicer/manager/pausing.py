"""Stops the schedulers, and lets them go on.

Probes stop before anything is sent, since a paused scheduler would keep one for ever, and no cache
can be flushed under one.
"""

import contextlib
from collections.abc import AsyncIterator

from smg_grpc_servicer.errors import cannot
from smg_grpc_servicer.ipc.calls import Continue, Pause, Result
from smg_grpc_servicer.manager.control import ControlCalls
from smg_grpc_servicer.manager.ranks import Ranks
from smg_grpc_servicer.manager.requests import RequestTable
from smg_grpc_servicer.waiting import wait_for


class Pausing:
    def __init__(
        self, table: RequestTable, ranks: Ranks, control: ControlCalls, stall_timeout: float
    ) -> None:
        self._table = table
        self._ranks = ranks
        self._control = control
        self._stall_timeout = stall_timeout
        # What the schedulers were last told: nothing, in_place or retract.
        self.told = ""

    def check(self) -> None:
        if any(tracker.evidence.load_is_missing for tracker in self._ranks.trackers):
            raise cannot("without its load samples, a paused rank would be taken for a hung one")

    async def pause(self, pause: Pause) -> Result:
        # Retracting nothing costs nothing, and ends the overlap scheduler's last step.
        keeps_caches = pause.mode == "in_place" and self._table.in_schedulers
        order = pause if keeps_caches else Pause("retract")
        async with self.without_probes():
            self._ranks.allow_pause(True)
            await self._control.broadcast(order)
            self.told = order.mode
        return Result()

    async def go_on(self, order: Continue) -> Result:
        await self._control.broadcast(order)
        self.told, self._ranks.sends_probes = "", True
        self._ranks.allow_pause(False)
        return Result()

    async def abort_begun(self) -> Result:
        # A paused scheduler sends nothing.
        await self._table.abort(self._table.begun(), 0 if self.told else self._stall_timeout)
        return Result()

    @contextlib.asynccontextmanager
    async def without_probes(self) -> AsyncIterator[None]:
        ranks = self._ranks
        ranks.sends_probes = False
        try:
            await wait_for(lambda: not ranks.has_probes_out, self._stall_timeout / 4)
            yield
        finally:
            ranks.sends_probes = not self.told
