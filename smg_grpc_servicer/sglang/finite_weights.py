"""Looks for NaN and infinity in a model. One token would miss most experts and embeddings."""

import contextlib
from typing import Any

import torch

# Elements that are converted at a time, since torch cannot reduce 8-bit floats.
_CHUNK = 1 << 24
_BUFFERS = ("k_buffer", "v_buffer", "kv_buffer")


def not_finite(model: Any) -> set[str]:
    """The names of such parameters. It takes one pass over them, on their own device."""
    names = set()
    for name, parameter in model.named_parameters():
        # torch cannot read every packed type. The trial still has a say in those.
        with contextlib.suppress(NotImplementedError):
            if _is_not_finite(parameter.data):
                names.add(name)
    return names


def _is_not_finite(tensor: Any) -> bool:
    is_packed = "float4" in str(tensor.dtype)
    if not tensor.is_floating_point() or is_packed or tensor.is_meta or not tensor.numel():
        return False
    if tensor.element_size() > 1:
        ends = torch.stack([tensor.amin(), tensor.amax()])
    else:
        rows = torch.atleast_1d(tensor)
        parts = rows.split(max(1, _CHUNK * len(rows) // rows.numel()))
        ends = torch.stack([part.to(torch.bfloat16).abs().amax() for part in parts])
    # A bias of minus infinity rules out a token or an expert.
    is_a_mask = ends.isneginf() & (tensor.ndim < 2)
    return not bool((ends.isfinite() | is_a_mask).all())


def scrub_cache(pool: Any) -> None:
    """Takes out what earlier weights have left in a KV cache, and changes no finite number."""
    for name, held in vars(pool).items():
        if name.endswith("kv_pool") and held is not None:
            scrub_cache(held)
        elif name in _BUFFERS and held is not None:
            for tensor in held if isinstance(held, list | tuple) else [held]:
                if torch.is_tensor(tensor) and tensor.element_size() > 1:
                    # A row is a token or a page. Those past the pool's size may have no memory.
                    rows = pool.size if len(tensor) > pool.size else pool.size // pool.page_size
                    tensor[:rows].nan_to_num_(0, 0, 0)
