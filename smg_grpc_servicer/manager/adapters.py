"""The LoRA adapters that the schedulers hold. They assert on an id that they do not expect."""

import logging
import secrets
from collections.abc import Callable

from smg_grpc_servicer.errors import quoted
from smg_grpc_servicer.ipc.calls import Adapter, LoadAdapter, Result, UnloadAdapter
from smg_grpc_servicer.manager.control import ControlCalls
from smg_grpc_servicer.manager.requests import RequestTable

logger = logging.getLogger(__name__)


class Adapters:
    def __init__(
        self,
        preloaded: list[Adapter],
        control: ControlCalls,
        table: RequestTable,
        most: int | None = None,
    ) -> None:
        self._most = most
        self._usable = {adapter.lora_id: adapter for adapter in preloaded}
        # The id is part of the prefix cache's key, so the schedulers get a new one at each load.
        self._engine_ids = {adapter.lora_id: adapter.lora_id for adapter in preloaded}
        # Those whose load or unload has begun and not ended, by the caller's id.
        self._changing: dict[str, Adapter] = {}
        self._control = control
        self._table = table
        # Ids that only some ranks may hold, after a call that failed on the others.
        self._spoiled_ids: set[str] = set()
        self.on_change: Callable[[], None] = lambda: None

    def __contains__(self, lora_id: str) -> bool:
        return lora_id in self._usable

    def engine_id(self, lora_id: str) -> str:
        return self._engine_ids[lora_id]

    def listing(self, success: bool = True, message: str = "") -> Result:
        return Result(success=success, message=message, adapters=list(self._usable.values()))

    async def restore(self, wanted: list[Adapter]) -> None:
        """Make a new engine hold what the last one held, under the same ids."""
        by_source = {(each.lora_name, each.lora_path): each for each in wanted}
        for preloaded in list(self._usable.values()):
            # SGLang may draw their ids anew at each start.
            if kept := by_source.pop((preloaded.lora_name, preloaded.lora_path), None):
                del self._usable[preloaded.lora_id]
                self._engine_ids[kept.lora_id] = self._engine_ids.pop(preloaded.lora_id)
                self._usable[kept.lora_id] = kept
            else:
                await self.unload(UnloadAdapter(preloaded.lora_name, ""))
        for adapter in by_source.values():
            if not (result := await self.load(adapter)).success:
                logger.error("adapter %s is lost: %s", quoted(adapter.lora_name), result.message)

    async def load(self, adapter: Adapter) -> Result:
        if adapter.lora_id in self._usable or self._named(adapter.lora_name):
            return self.listing(False, "an adapter with this lora_id or lora_name is loaded")
        if adapter.lora_id in self._changing or any(
            each.lora_name == adapter.lora_name for each in self._changing.values()
        ):
            return self.listing(
                False, "this lora_id or lora_name is still being loaded or unloaded"
            )
        if adapter.lora_id in self._spoiled_ids:
            return self.listing(False, "some ranks may still hold this lora_id; use another")
        # SGLang would evict one, and load it again on use. Our callers expect theirs to stay.
        if self._most is not None and len(self._usable) + len(self._changing) >= self._most:
            message = f"{self._most} adapters are loaded, the --max-loaded-loras; unload one"
            return self.listing(False, message)
        engine_id = secrets.token_hex(16)
        self._changing[adapter.lora_id] = adapter
        try:
            order = LoadAdapter(adapter.lora_name, adapter.lora_path, engine_id, adapter.pinned)
            replies = await self._control.gather(order)
        finally:
            del self._changing[adapter.lora_id]
        result = self._control.combine(replies)
        if result.success:
            self._usable[adapter.lora_id], self._engine_ids[adapter.lora_id] = adapter, engine_id
            self.on_change()
        elif any(reply.success for reply in replies):
            self._spoiled_ids.add(adapter.lora_id)
        return self.listing(result.success, result.message)

    async def unload(self, call: UnloadAdapter) -> Result:
        adapter = self._named(call.lora_name)
        if adapter is None or call.lora_id not in ("", adapter.lora_id):
            return self.listing(False, "no loaded adapter has this lora_name and lora_id")
        self._changing[adapter.lora_id] = self._usable.pop(adapter.lora_id)
        order = UnloadAdapter(adapter.lora_name, self._engine_ids.pop(adapter.lora_id))
        self.on_change()
        try:
            # Before taking a turn: its streams can last for minutes.
            await self._table.adapter_unused(order.lora_id)
            result = await self._control.when_free(order, lambda: self._control.broadcast(order))
        finally:
            del self._changing[adapter.lora_id]
        if not result.success:
            self._spoiled_ids.add(adapter.lora_id)
        return self.listing(result.success, result.message)

    def _named(self, name: str) -> Adapter | None:
        return next((each for each in self._usable.values() if each.lora_name == name), None)
