"""Makes one vector of each input's token states, as the model's modules declare.

All of it runs on the model's device, in float32, and never makes the host wait for the device.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from smg_grpc_servicer.errors import one_line
from smg_grpc_servicer.sglang.embedding_modules import Dense, LayerNorm, Mode, Modules, Normalize

# Any of these holds a step's weights. The first is preferred.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class Head:
    """Raises ValueError if a step's weights are missing or do not fit."""

    def __init__(self, modules: Modules, device: Any = "cpu", *, normalizes: bool = True) -> None:
        self._recipe = modules.recipe
        steps = list(zip(modules.recipe.steps, modules.step_paths, strict=True))
        while not normalizes and steps and isinstance(steps[-1][0], Normalize):
            steps.pop()
        self._steps = [_build(step, modules.folder, path, device) for step, path in steps]

    def __call__(self, states: Any, lengths: Any, token_count: int) -> Any:
        """`states` has the inputs' tokens end to end, and after them any padding for a graph."""
        import torch

        states, lengths = states[:token_count], lengths.long()
        vectors = torch.cat([_pool(mode, states, lengths) for mode in self._recipe.modes], dim=1)
        for step in self._steps:
            vectors = step(vectors)
        return vectors[:, : self._recipe.truncate_dim].contiguous()


def _pool(mode: Mode, states: Any, lengths: Any) -> Any:
    import torch

    ends, counts = lengths.cumsum(0), lengths[:, None].float()
    if mode == "lasttoken":
        return states[ends - 1].float()
    if mode == "cls":
        return states[ends - lengths].float()
    # Each input by itself, so that its batch cannot change it. `unsafe` skips a check on the host.
    reduce = functools.partial(torch.segment_reduce, lengths=lengths, unsafe=True)
    if mode == "max":
        return reduce(states, "max").float()
    if mode == "weightedmean":
        starts = (ends - lengths).repeat_interleave(lengths, output_size=len(states))
        places = torch.arange(1, len(states) + 1, device=states.device) - starts
        return reduce(states * places[:, None].float(), "sum") / (counts * (counts + 1) / 2)
    return reduce(states.float(), "sum") / (counts if mode == "mean" else counts.sqrt())


def _build(
    step: Dense | LayerNorm | Normalize, folder: Path, path: str, device: Any
) -> Callable[[Any], Any]:
    from torch import nn

    if isinstance(step, Normalize):
        return functools.partial(nn.functional.normalize, dim=-1)
    # The parts have the names that their weights are saved under.
    parts = nn.ModuleDict()
    if isinstance(step, LayerNorm):
        parts["norm"] = nn.LayerNorm(step.dimension)
    else:
        parts["linear"] = nn.Linear(step.in_features, step.out_features, step.bias)
        parts["activation_function"] = _activation(step.activation_function, path)
        if step.use_residual and step.in_features != step.out_features:
            parts["residual"] = nn.Linear(step.in_features, step.out_features, bias=False)
        elif step.use_residual:
            parts["residual"] = nn.Identity()
    _load_weights(parts.float(), folder, path)
    parts.to(device).eval().requires_grad_(False)
    if isinstance(step, LayerNorm):
        return lambda vectors: parts.norm(vectors)

    def dense(vectors: Any) -> Any:
        result = parts.activation_function(parts.linear(vectors))
        return result + parts.residual(vectors) if step.use_residual else result

    return dense


def _activation(name: str, path: str) -> Any:
    from torch import nn

    # Looked up, not imported: a model's files must not choose code to run.
    kind: Any = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    if kind is not nn.Identity and getattr(kind, "__module__", "") != nn.Tanh.__module__:
        raise ValueError(f"the activation_function of {path}, {name}, is not one of torch.nn's")
    try:
        return kind()
    except TypeError:
        raise ValueError(f"the activation_function of {path}, {name}, needs arguments") from None


def _load_weights(parts: Any, folder: Path, path: str) -> None:
    import torch
    from safetensors.torch import load_file

    name = next((each for each in WEIGHT_FILES if (folder / path / each).exists()), None)
    if name is None:
        raise ValueError(f"{path} has no {' or '.join(WEIGHT_FILES)}")
    file = folder / path / name
    try:
        if file.suffix == ".safetensors":
            parts.load_state_dict(load_file(file))
        else:
            parts.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    # A damaged file raises errors of torch, pickle, zipfile and safetensors.
    except Exception as error:
        raise ValueError(f"{path}/{name}: {one_line(error)}") from error
    if not all(weights.isfinite().all() for weights in parts.parameters()):
        raise ValueError(f"{path}/{name} has weights that are not finite")
