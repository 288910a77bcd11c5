"""Fails the load of a LoRA adapter that does not fit the model. Its first use would crash.

SGLang checks an adapter's shapes only as it copies them to the device, in the middle of a batch.
So that copy is tried at load, into buffers that have the same shapes and no memory.
"""

import copy
from typing import Any

from smg_grpc_servicer.sglang.patches.patching import require, wrap


def try_adapters_at_load() -> None:
    from sglang.srt.lora.lora_manager import LoRAManager
    from sglang.srt.lora.mem_pool import LoRAMemoryPool

    require(LoRAMemoryPool, "load_lora_weight_to_buffer")

    @wrap(LoRAManager, "load_lora_weights")
    def load_and_try(load: Any, manager: Any, reference: Any) -> None:
        load(manager, reference)
        # Those of --lora-paths load before there is a pool.
        if getattr(manager, "memory_pool", None) is not None:
            _try_copying(manager, reference)

    @wrap(LoRAManager, "init_memory_pool")
    def try_preloaded(init: Any, manager: Any) -> None:
        init(manager)
        for reference in manager.lora_refs.values():
            _try_copying(manager, reference)


def _try_copying(manager: Any, reference: Any) -> None:
    pool = copy.copy(manager.memory_pool)
    vars(pool).update(_without_memory(vars(pool)))
    modules = (manager.lora_modules, manager.embed_tokens_module, manager.lm_head_module)
    uid = reference.lora_id
    try:
        pool.load_lora_weight_to_buffer(uid, 0, manager.loras[uid], *modules)
    except NotImplementedError:
        # An operation that needs real memory says nothing about the adapter.
        return
    except Exception as error:
        del manager.loras[uid]
        raise ValueError(
            f"adapter {reference.lora_name} does not fit the model: {error}"
        ) from error


def _without_memory(value: Any) -> Any:
    import torch

    if type(value) is dict:
        return {name: _without_memory(each) for name, each in value.items()}
    if type(value) is list:
        return [_without_memory(each) for each in value]
    return torch.empty_like(value, device="meta") if isinstance(value, torch.Tensor) else value
