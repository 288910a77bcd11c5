"""The LoRA adapters that the schedulers hold. They assert on an id that they do not expect."""

from smg_grpc_servicer.ipc.calls import Adapter, LoadAdapter, Result, UnloadAdapter
from smg_grpc_servicer.manager.control import ControlCalls
from smg_grpc_servicer.manager.requests import RequestTable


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
        self._control = control
        self._table = table
        # Ids that only some ranks may hold, after a call that failed on the others.
        self._spoiled_ids: set[str] = set()

    def __contains__(self, lora_id: str) -> bool:
        return lora_id in self._usable

    def listing(self, success: bool = True, message: str = "") -> Result:
        return Result(success=success, message=message, adapters=list(self._usable.values()))

    async def load(self, call: LoadAdapter) -> Result:
        adapter = call.adapter
        if adapter.lora_id in self._usable or self._named(adapter.lora_name):
            return self.listing(False, "an adapter with this lora_id or lora_name is loaded")
        if adapter.lora_id in self._spoiled_ids:
            return self.listing(False, "some ranks may still hold this lora_id; use another")
        # SGLang would evict one, and load it again on use. Our callers expect theirs to stay.
        if self._most is not None and len(self._usable) >= self._most:
            message = f"{self._most} adapters are loaded, the --max-loaded-loras; unload one"
            return self.listing(False, message)
        replies = await self._control.gather(call)
        result = self._control.combine(replies)
        if result.success:
            self._usable[adapter.lora_id] = adapter
        elif any(reply.success for reply in replies):
            self._spoiled_ids.add(adapter.lora_id)
        return self.listing(result.success, result.message)

    async def unload(self, call: UnloadAdapter) -> Result:
        adapter = self._named(call.lora_name)
        if adapter is None or call.lora_id not in ("", adapter.lora_id):
            return self.listing(False, "no loaded adapter has this lora_name and lora_id")
        del self._usable[adapter.lora_id]
        await self._table.adapter_unused(adapter.lora_id)
        result = await self._control.broadcast(UnloadAdapter(adapter.lora_name, adapter.lora_id))
        if not result.success:
            self._spoiled_ids.add(adapter.lora_id)
        return self.listing(result.success, result.message)

    def _named(self, name: str) -> Adapter | None:
        return next((each for each in self._usable.values() if each.lora_name == name), None)
