"""Lets a process that runs no model learn the GPUs' size without a CUDA context.

Under MIG, nvidia-smi does not tell it. SGLang then asks in a way that makes a context on each GPU,
which takes hundreds of MiB. A standby would take them after the KV cache has been sized.
"""

import sys

from smg_grpc_servicer.sglang.patches.patching import replace
from smg_grpc_servicer.sglang.seam import Sglang


def read_sizes_without_a_context(sgl: Sglang) -> None:
    """Call this before the arguments are resolved."""
    home = sys.modules[sgl.get_nvgpu_memory_capacity.__module__]
    replace(home, "_cuda_mem_fallback", _smallest_gpu_mib)


def _smallest_gpu_mib(reason: str) -> int:
    import torch

    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    if not (sizes := [each.total_memory for each in devices]):
        raise RuntimeError(f"{reason} torch finds no CUDA device either")
    return int(min(sizes)) >> 20
