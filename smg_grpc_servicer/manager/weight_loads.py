"""Gives the schedulers new weights, tries them, and puts the old ones back if they are bad."""

import asyncio

from smg_grpc_servicer.errors import RequestError, cannot, invalid, quoted
from smg_grpc_servicer.ipc.calls import (
    CheckWeights,
    ContinueForTrial,
    FlushCache,
    LoadWeights,
    Pause,
    Result,
    UpdateWeights,
)
from smg_grpc_servicer.ipc.files import Files
from smg_grpc_servicer.manager.control import ControlCalls
from smg_grpc_servicer.manager.engine import Engine
from smg_grpc_servicer.manager.pausing import Pausing
from smg_grpc_servicer.manager.ranks import Ranks
from smg_grpc_servicer.manager.requests import RequestTable
from smg_grpc_servicer.manager.trial import Trial
from smg_grpc_servicer.weights.survey import survey_update


class WeightLoads:
    def __init__(
        self,
        engine: Engine,
        table: RequestTable,
        ranks: Ranks,
        control: ControlCalls,
        pausing: Pausing,
        stall_timeout: float,
    ) -> None:
        self._engine = engine
        self._table = table
        self._ranks = ranks
        self._control = control
        self._pausing = pausing
        self._stall_timeout = stall_timeout
        self.trial = Trial(engine)
        # The way back: the last weights that this engine has loaded whole.
        self._files = engine.files
        # By its folder, since a name on the hub may come to stand for a later revision.
        self._source = UpdateWeights(
            engine.files.folder or engine.facts.model_info.get("model_path", "")
        )

    async def survey(self, path: str) -> Files:
        return await asyncio.to_thread(survey_update, path, self._engine.files)

    async def check(self, update: UpdateWeights) -> Result:
        """Raises RequestError if its checkpoint does not fit."""
        files = await self.survey(update.model_path)
        await asyncio.to_thread(self._engine.check, update)
        replies = await self._control.gather(CheckWeights(update.model_path, update.load_format))
        if causes := [each.message for each in replies if not each.success]:
            raise invalid(_about(update, min(causes)))
        return Result(files=files)

    async def load(self, step: LoadWeights) -> Result:
        update, files = step.update, await self.survey(step.update.model_path)
        if files != step.files:
            if step.is_restore:
                raise RequestError("NOT_FOUND", "its files have changed")
            await self.check(update)
        if self._table.begun() and not step.may_mix:
            return Result(success=False, is_early=True)
        async with self._pausing.without_probes():
            await self._make_way(update)
            cause = await self._load(update, files)
            # Weights that have been served need no trial.
            if not (cause or step.is_restore):
                cause = await self._try(update)
            if cause:
                return await self._take_back(update, cause)
        self._files, self._source, self._ranks.forgives_nan = files, update, False
        untried = " and finite; no token was tried" if self._keeps_running_requests else ""
        return Result(message=f"the weights are updated{untried}", files=files)

    @property
    def _keeps_running_requests(self) -> bool:
        return self._pausing.told == "in_place"

    async def _make_way(self, update: UpdateWeights) -> None:
        if self._keeps_running_requests and not self._table.in_schedulers:
            # Those that ended during the pause are still in the schedulers' batches.
            await self._pausing.pause(Pause("retract"))
        # Before the load, so that a cache that cannot be flushed leaves the old weights in place.
        flush = FlushCache(0 if self._pausing.told else self._stall_timeout)
        if update.flush_cache and not (await self._control.broadcast(flush)).success:
            raise cannot("the cache could not be flushed. Nothing has changed")

    async def _load(self, update: UpdateWeights, files: Files) -> str:
        """Empty, or why weights that every rank has loaded are bad."""
        replies = await self._control.gather(update)
        result = self._control.combine(replies)
        if all(each.success or each.is_not_finite for each in replies):
            if await self.survey(update.model_path) != files:
                return "its files changed while they were read"
            return "" if result.success else result.message
        is_untouched = all(each.is_untouched for each in replies)
        # After a load that has failed, SGLang reads the old files again.
        is_undone = not any(each.success or each.is_damaged for each in replies)
        if is_untouched or (is_undone and await self._has_a_way_back()):
            raise cannot(result.message)
        raise self._damaged(f"ranks may hold different weights: {result.message}")

    async def _try(self, update: UpdateWeights) -> str:
        if self._keeps_running_requests:
            # Any step would be theirs too.
            return ""
        if self._pausing.told:
            await self._control.broadcast(ContinueForTrial(torch_empty_cache=False))
        try:
            return await self.trial.run(self._control.budget(update))
        finally:
            if self._pausing.told:
                await self._control.broadcast(Pause("retract"))

    async def _has_a_way_back(self) -> bool:
        return await self.survey(self._files.folder) == self._files

    async def _take_back(self, update: UpdateWeights, cause: str) -> Result:
        """Or one bad checkpoint would put a whole fleet out."""
        obstacle = "their files have changed"
        if await self._has_a_way_back():
            back = await self._control.broadcast(self._source)
            obstacle = await self._try(self._source) if back.success else back.message
        if obstacle:
            raise self._damaged(
                f"the weights of {quoted(update.model_path)} are unusable ({cause}), "
                f"and the old ones cannot be put back: {obstacle}"
            )
        self._ranks.forgives_nan = False
        message = _about(update, f"{cause}. The old weights are back")
        return Result(False, message, "INVALID_ARGUMENT", files=self._files)

    def _damaged(self, reason: str) -> RequestError:
        self._ranks.forgives_nan = True
        self._table.fail_all(RequestError("UNAVAILABLE", reason))
        return RequestError("DATA_LOSS", reason)


def _about(update: UpdateWeights, cause: str) -> str:
    return f"model_path {quoted(update.model_path)}: {cause}"
