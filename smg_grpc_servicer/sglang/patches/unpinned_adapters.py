"""Lets LoRA run on a CPU. SGLang pins its small index tensors, which takes a GPU's driver."""

from typing import Any

from smg_grpc_servicer.sglang.patches.patching import replace


class _WithoutPinning:
    """Stands in for `torch` in two modules. `torch.device` knows the real functions by identity."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torch, name)

    def tensor(self, *args: Any, pin_memory: bool = False, **options: Any) -> Any:
        return self._torch.tensor(*args, **options)

    def zeros(self, *args: Any, pin_memory: bool = False, **options: Any) -> Any:
        return self._torch.zeros(*args, **options)


def leave_adapters_unpinned(args: Any) -> None:
    if not args.enable_lora or args.device != "cpu":
        return
    import torch
    from sglang.srt.lora import layers
    from sglang.srt.lora.backend import torch_backend

    for module in (layers, torch_backend):
        replace(module, "torch", _WithoutPinning(torch))
    replace(torch.Tensor, "pin_memory", lambda tensor: tensor)
