"""Pausing the schedulers, and giving them new weights.

The gate closes first and opens last, so that no request starts in between. Probes stop before
anything is sent, since a paused scheduler would hold one for ever, and no cache can be flushed
under one. Each method is the `steps` of one control call.
"""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from smg_grpc_servicer.errors import FatalError, RequestError, cannot, invalid, quoted
from smg_grpc_servicer.ipc.calls import (
    CheckWeights,
    Continue,
    ContinueForTrial,
    FlushCache,
    Pause,
    Result,
    UpdateWeights,
)
from smg_grpc_servicer.ipc.reports import Steered
from smg_grpc_servicer.manager.control import ControlCalls
from smg_grpc_servicer.manager.engine import Engine
from smg_grpc_servicer.manager.ranks import Ranks
from smg_grpc_servicer.manager.requests import RequestTable
from smg_grpc_servicer.manager.trial import Trial
from smg_grpc_servicer.recovery.stamps import stamp_of
from smg_grpc_servicer.waiting import wait_for


class Steering:
    def __init__(
        self,
        engine: Engine,
        table: RequestTable,
        ranks: Ranks,
        control: ControlCalls,
        stall_timeout: float,
    ) -> None:
        self._engine = engine
        self._table = table
        self._ranks = ranks
        self._control = control
        self._stall_timeout = stall_timeout
        self.state = Steered()
        self.trial = Trial(engine)
        self.on_change: Callable[[], None] = lambda: None
        # What the model's files were like when they were loaded.
        self.stamp = stamp_of(self.model_path)
        # A call that has overrun its turn may still wait for a reply.
        self._is_busy = False

    @property
    def model_path(self) -> str:
        first: str = self._engine.facts.model_info.get("model_path", "")
        return self.state.weights.model_path if self.state.weights else first

    async def restore(self, earlier: Steered) -> None:
        """Before a new engine's warm-up. `pause_again` follows it."""
        self.state = replace(earlier, damage="")
        if weights := earlier.weights:
            self.stamp = stamp_of(weights.model_path)
            # Its folder may have been written over. The warm-up is its trial.
            if cause := await self._reload(weights):
                raise FatalError(f"cannot load {quoted(weights.model_path)}: {cause}")
        self._table.gate.is_closed = self._table.gate.passes_warmups = bool(earlier.pause)

    async def pause_again(self) -> Result:
        self._table.gate.passes_warmups = False
        if self.state.pause:
            await self._halt(Pause("retract"))
        return Result()

    async def perform(self, operation: Pause | Continue | UpdateWeights) -> Result:
        if self._is_busy:
            raise RequestError("FAILED_PRECONDITION", "an earlier pause or update is still running")
        self._is_busy = True
        try:
            await asyncio.to_thread(self._engine.check, operation)
            if isinstance(operation, Continue):
                return await self._continue(operation)
            self._table.gate.is_closed = True
            if isinstance(operation, Pause):
                return await self._pause(operation)
            return await self._update(operation)
        finally:
            self._is_busy = False
            self._ranks.forgives_nan = bool(self.state.damage)
            if not self.state.pause:
                self._ranks.allow_pause(False)
                self._ranks.sends_probes = True
                self._table.open_gate()
            self.on_change()

    async def _pause(self, pause: Pause) -> Result:
        if any(tracker.evidence.load_is_missing for tracker in self._ranks.trackers):
            raise cannot("without its load samples, a paused rank would be taken for a hung one")
        if pause.mode == "abort":
            await self._abort_all()
        # Retracting nothing costs nothing, and ends the overlap scheduler's last step.
        keeps_caches = pause.mode == "in_place" and self._table.in_schedulers
        await self._halt(pause if keeps_caches else Pause("retract"))
        self.state.pause = pause.mode
        return Result(message="paused")

    async def _continue(self, order: Continue) -> Result:
        if self.state.pause:
            await self._control.broadcast(order)
            self.state.pause = ""
        return Result(message="generation goes on")

    async def _update(self, update: UpdateWeights) -> Result:
        # Before any request is aborted or waited for.
        if cause := await self._misfit(update):
            raise _unfit(update, cause)
        if update.abort_all_requests:
            await self._abort_all()
        await self._make_way(update)
        # Before the load, so that a cache that cannot be flushed leaves the old weights in place.
        if update.flush_cache:
            flush = FlushCache(0 if self.state.pause else self._stall_timeout)
            if not (await self._control.broadcast(flush)).success:
                raise cannot(
                    "the cache is in use: pause with mode retract or abort, or let the requests "
                    "finish. Nothing has changed"
                )
        result = await self._load(update)
        if result.success and update.keep_pause and not self.state.pause:
            await self._pause(Pause("retract"))
        return result

    async def _make_way(self, update: UpdateWeights) -> None:
        table, patience = self._table, self._control.budget(update)
        if not self.state.pause:
            if not await wait_for(lambda: not table.in_schedulers, patience):
                raise RequestError(
                    "DEADLINE_EXCEEDED",
                    f"{table.in_schedulers} requests still run after {patience:g} s. "
                    "Nothing has changed",
                )
            await self._stop_probes()
        elif not table.in_schedulers:
            # Those that ended during a pause in place are still in the schedulers' batches.
            await self._control.broadcast(Pause("retract"))

    async def _load(self, update: UpdateWeights) -> Result:
        stamp = stamp_of(update.model_path)
        replies = await self._control.gather(update)
        result = self._control.combine(replies)
        if not result.success and not all(each.success or each.is_not_finite for each in replies):
            # After a failure SGLang reads the old files again.
            if self._files_changed or any(each.success or each.is_damaged for each in replies):
                raise self._damaged(f"ranks may hold different weights: {result.message}")
            raise cannot(result.message)
        if cause := result.message if not result.success else await self._try_weights(update):
            raise await self._take_back(update, cause)
        version = update.weight_version or (
            self.state.weights and self.state.weights.weight_version
        )
        self.state.weights = replace(update, weight_version=version or None)
        self.state.damage, self.stamp = "", stamp
        if self._holds_running_requests:
            return Result(message="the weights are updated and finite; no token was tried")
        return Result(message="the weights are updated")

    @property
    def _files_changed(self) -> bool:
        return stamp_of(self.model_path) != self.stamp

    @property
    def _holds_running_requests(self) -> bool:
        return self.state.pause == "in_place" and bool(self._table.in_schedulers)

    async def _misfit(self, update: UpdateWeights) -> str:
        replies = await self._control.gather(CheckWeights(update.model_path, update.load_format))
        return min((each.message for each in replies if not each.success), default="")

    async def _reload(self, weights: UpdateWeights) -> str:
        """Empty, or why weights that have been served do not load again."""
        try:
            # The first weights may have a name on the hub in place of a folder.
            if self.state.weights:
                await asyncio.to_thread(self._engine.check, weights)
        except RequestError as error:
            return error.message
        if cause := await self._misfit(weights):
            return cause
        result = await self._control.broadcast(weights)
        return "" if result.success else result.message

    async def _try_weights(self, update: UpdateWeights) -> str:
        if self._holds_running_requests:
            # Any step would be theirs too.
            return ""
        if self.state.pause:
            await self._control.broadcast(ContinueForTrial(torch_empty_cache=False))
        try:
            return await self.trial.run(self._control.budget(update))
        finally:
            if self.state.pause:
                await self._control.broadcast(Pause("retract"))

    async def _take_back(self, update: UpdateWeights, cause: str) -> RequestError:
        """Load the old weights again, or one bad checkpoint would put a whole fleet out."""
        # By now a name on the hub may stand for a later revision.
        old = self.state.weights or UpdateWeights(self._engine.facts.model_dir or self.model_path)
        if self._files_changed:
            obstacle = "their files have changed"
        else:
            obstacle = await self._reload(old) or await self._try_weights(old)
        if obstacle:
            return self._damaged(
                f"the weights of {quoted(update.model_path)} are unusable ({cause}), "
                f"and the old ones cannot be put back: {obstacle}"
            )
        self.state.damage = ""
        return _unfit(update, f"{cause}. The old weights are back")

    def _damaged(self, reason: str) -> RequestError:
        self.state.damage = reason
        self._table.fail_all(RequestError("UNAVAILABLE", reason))
        return RequestError("DATA_LOSS", reason)

    async def _abort_all(self) -> None:
        # A paused scheduler sends nothing.
        await self._table.abort(self._table.begun(), 0 if self.state.pause else self._stall_timeout)

    async def _halt(self, pause: Pause) -> None:
        await self._stop_probes()
        self._ranks.allow_pause(True)
        await self._control.broadcast(pause)

    async def _stop_probes(self) -> None:
        self._ranks.sends_probes = False
        await wait_for(lambda: not self._ranks.has_probes_out, self._stall_timeout / 4)


def _unfit(update: UpdateWeights, cause: str) -> RequestError:
    return invalid(f"model_path {quoted(update.model_path)}: {cause}")
