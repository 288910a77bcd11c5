"""Loads and unloads LoRA adapters. The schedulers assert on an id that they do not expect."""

import asyncio
import secrets

from msgspec.structs import replace

from smg_grpc_servicer.ipc.calls import Adapter, LoadAdapter, Result, UnloadAdapter
from smg_grpc_servicer.manager.control import ControlCalls
from smg_grpc_servicer.weights.survey import as_loaded, survey


class Adapters:
    def __init__(self, preloaded: list[Adapter], control: ControlCalls) -> None:
        # By name. The id is part of the prefix cache's key, so each load gets a new one.
        self.engine_ids = {adapter.lora_name: adapter.lora_id for adapter in preloaded}
        self._control = control
        # Callers' ids that only some ranks may hold, after a call that failed on the others.
        self._spoiled_ids: set[str] = set()

    async def load(self, load: LoadAdapter) -> Result:
        lora_id = load.adapter.lora_id
        if lora_id in self._spoiled_ids:
            return Result(False, "some ranks may still hold this lora_id; use another")
        order = replace(load, lora_id=secrets.token_hex(16))
        before = await asyncio.to_thread(survey, load.lora_path)
        replies = await self._control.gather(order)
        result = self._control.combine(replies)
        if result.success:
            self.engine_ids[load.lora_name] = order.lora_id
            result.files = as_loaded(before, await asyncio.to_thread(survey, load.lora_path))
        elif any(reply.success for reply in replies):
            self._spoiled_ids.add(lora_id)
        return result

    async def unload(self, unload: UnloadAdapter) -> Result:
        order = replace(unload, lora_id=self.engine_ids.pop(unload.lora_name))
        result = await self._control.broadcast(order)
        if not result.success:
            self._spoiled_ids.add(unload.lora_id)
        return result
