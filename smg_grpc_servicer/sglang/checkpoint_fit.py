"""Judges from a checkpoint's headers whether it would replace all of a scheduler's weights.

SGLang's loaders skip what they do not know, leave what they do not find, and cut or pad what has
another width. So the load is rehearsed, and compared with that of the weights being served.
Those show which parameters come from a checkpoint at all, and how much of each is padding.
"""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import _getdtype

from smg_grpc_servicer.errors import one_line, quoted
from smg_grpc_servicer.sglang.rehearsal import Header, Headers, NeedsDataError, Slot, rehearse

logger = logging.getLogger(__name__)

# Begins the cause where a load would work, but not reach every parameter.
LEAVES = "it leaves"
# Some checkpoints have these, and every model can compute them.
_COMPUTED = re.compile(r"inv_freq$|position_ids$|(cos|sin)_cached$")
_ONE_EXPERT = re.compile(r"(?<=experts\.)\d+\.")
_LAYER = re.compile(r"\blayers\.(\d+)\.")
# Some linear layers round their width up to a multiple of this.
_ALIGNMENT = 8

Slots = dict[str, Slot]


def read_headers(files: Iterable[str]) -> Headers:
    headers = {}
    for path in files:
        if path.endswith(".safetensors"):
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    part = file.get_slice(name)
                    headers[name] = _header(tuple(part.get_shape()), part.get_dtype())
        else:
            tensors = torch.load(path, map_location="meta", weights_only=True)
            headers |= {
                name: Header(tuple(each.shape), each.dtype) for name, each in tensors.items()
            }
    return headers


def _header(shape: tuple[int, ...], dtype: str) -> Header:
    if dtype == "F4":
        # torch counts pairs of them.
        return Header((*shape[:-1], shape[-1] // 2), torch.float4_e2m1fn_x2)
    return Header(shape, torch.float8_e8m0fnu if dtype == "F8_E8M0" else _getdtype(dtype))


def misfit(
    model: Any,
    new: Headers,
    served: Headers | None,
    load: Callable[[Any, Iterator[tuple[str, Any]]], None],
) -> str:
    """Empty if it fits. `served` is None where the weights came from no checkpoint's tensors."""
    if served and served.keys() == new.keys() and all(_agree(new[n], served[n]) for n in new):
        return ""
    try:
        before = rehearse(model, served, load) if served else None
    except Exception as error:  # noqa: BLE001
        return _by_names(model, new, served, error)
    if served and before and (cause := _other_tensor(new, served, _sources(before))):
        return cause
    try:
        after = rehearse(model, new, load)
    except NeedsDataError as error:
        return _by_names(model, new, served, error)
    except Exception as error:  # noqa: BLE001
        return f"the model's loader fails on it: {one_line(error)}"
    skipped = sorted(new.keys() - _sources(after) - (served or {}).keys())
    if served and before:
        gaps, cause = _gaps(after, before, new), _other_fusing(after, before, new, served)
    else:
        gaps, cause = _gaps_alone(after), _other_width(after, new)
    if gaps:
        unknown = [name for name in skipped if not _COMPUTED.search(name)]
        return f"{LEAVES} {_some(gaps)} unloaded, wholly or in part" + (
            f", and the model does not read its {_some(unknown)}" if unknown else ""
        )
    return cause or _lost_part(skipped, _sources(after), new)


def _sources(slots: Slots) -> set[str]:
    return {name for slot in slots.values() for name in slot.writes.sources}


def _some(names: list[str]) -> str:
    return quoted(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _kind(dtype: Any) -> str:
    """A copy converts between wide floats. The numbers of any other type need their scales."""
    return "float" if dtype.is_floating_point and dtype.itemsize > 1 else str(dtype)


def _agree(one: Header, other: Header) -> bool:
    is_scalar = math.prod(one.shape) == math.prod(other.shape) == 1
    return (one.shape == other.shape or is_scalar) and _kind(one.dtype) == _kind(other.dtype)


def _described(header: Header) -> str:
    return f"{str(header.dtype).removeprefix('torch.')} {list(header.shape)}"


def _other_tensor(new: Headers, served: Headers, used: set[str]) -> str:
    for name in sorted(used & new.keys()):
        if not _agree(new[name], served[name]):
            return (
                f"its {quoted(name)} is {_described(new[name])}, "
                f"and the running model's is {_described(served[name])}"
            )
    return ""


def _gaps(after: Slots, before: Slots, new: Headers) -> list[str]:
    """By the names that the served checkpoint has for them."""
    gaps = set()
    for name, slot in before.items():
        if slot.loaded > (after[name].loaded if name in after else 0):
            gaps |= (slot.writes.sources - new.keys()) or {name}
    return sorted(name for name in gaps if not _COMPUTED.search(name))


def _other_fusing(after: Slots, before: Slots, new: Headers, served: Headers) -> str:
    """Tensors under other names must hold as much as those that they stand for."""
    uses = Counter(
        source
        for slots in (before, after)
        for writes in {id(slot.writes): slot.writes for slot in slots.values()}.values()
        for source in writes.sources
    )
    for name in sorted(after.keys() & before.keys()):
        come = sorted(after[name].writes.sources - served.keys())
        gone = sorted(before[name].writes.sources - new.keys())
        if not (come and gone):
            continue
        kinds = {_kind(new[each].dtype) for each in come}
        # Sizes say nothing of a tensor that is split over parameters, or of a scale for each part.
        is_measurable = all(uses[each] == 1 for each in come + gone) and all(
            math.prod(served[each].shape) > 1 for each in gone
        )
        if kinds != {_kind(served[each].dtype) for each in gone} or (
            is_measurable and _size(come, new) != _size(gone, served)
        ):
            return (
                f"its {quoted(come[0])}, of {_described(new[come[0]])}, does not fit in place of "
                f"{_some(gone)}"
            )
    return ""


def _size(names: list[str], headers: Headers) -> int:
    """Experts count as one: they come stacked or apart, and a rank may hold only some."""
    sizes = {}
    for name in names:
        is_stack = "experts" in name and not _ONE_EXPERT.search(name)
        if "shared_expert" not in name or len(names) == 1:
            sizes[_ONE_EXPERT.sub("", name)] = math.prod(headers[name].shape[is_stack:])
    return sum(sizes.values())


def _lost_part(skipped: list[str], used: set[str], new: Headers) -> str:
    """Such as a bias, or an adapter's halves, beside a weight that is loaded."""
    layers = {name.removesuffix(".weight") for name in used if name.endswith(".weight")}
    for name in skipped:
        header, parts = new[name], name.split(".")
        is_in_a_layer = any(".".join(parts[:end]) in layers for end in range(1, len(parts)))
        if is_in_a_layer and header.dtype.is_floating_point and math.prod(header.shape) > 1:
            return f"the model has no place for its {quoted(name)}"
    return ""


def _gaps_alone(after: Slots) -> list[str]:
    """With nothing to compare with. Scales and the like may be computed, and never loaded."""
    return [
        name
        for name, slot in after.items()
        if isinstance(slot.tensor, torch.nn.Parameter)
        and name.endswith(("weight", "bias"))
        and not _is_whole(slot)
    ]


def _is_whole(slot: Slot) -> bool:
    tensor, writes = slot.tensor, slot.writes
    padding = {each for each in writes.padded if math.prod(each.shape) < tensor.numel()}
    if slot.count(writes.loaded | padding) == tensor.numel():
        return True
    if tensor.ndim != 3:
        return False
    # Experts are padded in advance, all alike, and by less than one of two fused halves.
    shares: Counter[int] = Counter()
    for region in writes.loaded:
        shares[region.offset // tensor.stride(0)] += math.prod(region.shape)
    is_even = len(shares) in (1, len(tensor)) and len(set(shares.values())) == 1
    return is_even and 2 * slot.loaded > tensor.numel()


def _other_width(after: Slots, new: Headers) -> str:
    for name, slot in after.items():
        width = getattr(slot.module, "input_size", 0)
        is_plain = name.endswith(".weight") and _kind(slot.tensor.dtype) == "float"
        for source in sorted(slot.writes.sources) if is_plain and width else ():
            header = new[source]
            if header.dtype.is_floating_point and len(header.shape) == 2:
                # GPT-2 saves its layers transposed.
                sides = header.shape if ".c_" in source else header.shape[1:]
                if not any(side <= width < side + _ALIGNMENT for side in sides):
                    return f"its {quoted(source)} is {_described(header)}, for {width} inputs"
    return ""


def _by_names(model: Any, new: Headers, served: Headers | None, why: Exception) -> str:
    logger.warning("this load cannot be rehearsed, so names are compared: %s", one_line(why))
    config = getattr(model, "config", None)
    config = getattr(config, "text_config", None) or config

    def is_optional(name: str) -> bool:
        layer = _LAYER.search(name)
        is_draft = layer and int(layer[1]) >= getattr(config, "num_hidden_layers", math.inf)
        is_tied = "lm_head" in name and getattr(config, "tie_word_embeddings", False)
        return bool(is_draft or is_tied or "mtp" in name.split(".") or _COMPUTED.search(name))

    needed = {name for name in served or () if not is_optional(name)}
    if missing := sorted(needed - new.keys()):
        return f"it lacks {_some(missing)}; this model takes only the names that it now has"
    extra = sorted(new.keys() - served.keys()) if served else []
    return _other_tensor(new, served or {}, needed) or _lost_part(extra, needed, new)
