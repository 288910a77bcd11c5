"""Runs a model's own loader on tensors that have no data, and notes what would be written where.

Only that loader knows which tensors it renames, fuses, shards or skips. It works on a twin of
the model, whose tensors are on torch's meta device, so it needs no memory and changes nothing.
"""

import contextlib
import copy
import enum
import functools
import logging
import math
import sys
import threading
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# A loader may keep state in objects of these packages, so the twin has its own.
_PARTS_OF_A_MODEL = ("sglang.srt.models", "sglang.srt.layers.quantization")


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


Headers = dict[str, Header]


class NeedsDataError(Exception):
    """The loader does something that cannot be rehearsed."""


class Region(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass
class Writes:
    """What has gone into one tensor."""

    # The checkpoint's names.
    sources: set[str] = field(default_factory=set)
    loaded: set[Region] = field(default_factory=set)
    # Filled with a constant.
    padded: set[Region] = field(default_factory=set)


@dataclass
class Slot:
    """A parameter or a buffer, after a rehearsal."""

    tensor: Any
    module: Any
    writes: Writes

    def count(self, regions: set[Region]) -> int:
        return min(sum(math.prod(each.shape) for each in regions), int(self.tensor.numel()))

    @property
    def loaded(self) -> int:
        return self.count(self.writes.loaded)


def rehearse(
    model: Any, headers: Headers, load: Callable[[Any, Iterator[tuple[str, Any]]], None]
) -> dict[str, Slot]:
    """Raises NeedsDataError, or what `load` raises."""
    twins = _Twins()
    twin = twins.of(model)
    recorder = _Recorder(twins.real_storages)
    weights = [(name, recorder.source(name, header)) for name, header in headers.items()]
    try:
        with _contained(), torch.no_grad(), recorder:
            load(twin, iter(weights))
    except (NotImplementedError, RuntimeError, TypeError) as error:
        if isinstance(error, NotImplementedError) or "meta" in str(error).lower().split():
            raise NeedsDataError(str(error)) from error
        raise
    return {
        f"{path}.{name}".lstrip("."): Slot(tensor, module, recorder.writes_to(tensor))
        for path, module in twin.named_modules()
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None
    }


def _storage_id(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _region(tensor: Any) -> Region:
    return Region(tensor.storage_offset(), tuple(tensor.shape), tensor.stride())


def _without_data(tensor: Any) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class _Twins:
    """Copies a model's structure. A deep copy would fail on its process groups and streams."""

    def __init__(self) -> None:
        self._made: dict[int, Any] = {}
        self._by_address: dict[object, Any] = {}
        self.real_storages: set[int] = set()

    def of(self, thing: Any) -> Any:
        kind = type(thing)
        if id(thing) in self._made:
            return self._made[id(thing)]
        if isinstance(thing, torch.Tensor):
            return self._of_tensor(thing)
        if isinstance(thing, torch.nn.Module):
            return self._of_module(thing)
        if kind in (dict, OrderedDict, defaultdict):
            twin = self._made[id(thing)] = copy.copy(thing)
            twin.update({key: self.of(value) for key, value in thing.items()})
            return twin
        if kind in (list, tuple, set):
            return kind(map(self.of, thing))
        if kind is types.MethodType:
            return types.MethodType(thing.__func__, self.of(thing.__self__))
        if kind is functools.partial:
            return kind(self.of(thing.func), *self.of(thing.args), **self.of(thing.keywords))
        if kind.__module__.startswith(_PARTS_OF_A_MODEL) and not isinstance(thing, enum.Enum):
            twin = self._made[id(thing)] = copy.copy(thing)
            for name in (*getattr(thing, "__dict__", ()), *getattr(kind, "__slots__", ())):
                with contextlib.suppress(AttributeError, TypeError):
                    setattr(twin, name, self.of(getattr(thing, name)))
            return twin
        return thing

    def _of_module(self, module: Any) -> Any:
        twin = self._made[id(module)] = object.__new__(type(module))
        vars(twin).update({name: self.of(value) for name, value in vars(module).items()})
        # A stand-in for the class's method would be bound to the real model.
        vars(twin).pop("load_weights", None)
        if hasattr(type(module), "post_load_weights"):
            # It derives further tensors from the loaded ones, often by kernels.
            vars(twin)["post_load_weights"] = lambda *args, **kwargs: None
        return twin

    def _of_tensor(self, tensor: Any) -> Any:
        self.real_storages.add(_storage_id(tensor))
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if not (is_parameter or tensor.is_floating_point()):
            # Loaders look things up in these, such as which experts are this rank's.
            return tensor
        # Tied parameters may be two objects over the same memory.
        address = (_storage_id(tensor), _region(tensor), tensor.dtype)
        twin = self._by_address.setdefault(address, _without_data(tensor))
        if is_parameter:
            twin = torch.Tensor._make_subclass(type(tensor), twin, False)
        self._made[id(tensor)] = twin
        vars(twin).update({name: self.of(value) for name, value in vars(tensor).items()})
        return twin


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Follows the checkpoint's tensors through every operation, by their storages."""

    def __init__(self, real_storages: set[int]) -> None:
        super().__init__()
        self._real_storages = real_storages
        # Each keeps its storage, so that the id is not given out again.
        self._writes: dict[int, tuple[Any, Writes]] = {}
        # The sources of the number that was last read out of a tensor.
        self._number_from: set[str] = set()

    def source(self, name: str, header: Header) -> Any:
        tensor = torch.empty(header.shape, dtype=header.dtype, device="meta")
        self._note(tensor, {name})
        return tensor

    def writes_to(self, tensor: Any) -> Writes:
        key = _storage_id(tensor)
        if key not in self._writes:
            self._writes[key] = (tensor.untyped_storage(), Writes())
        return self._writes[key][1]

    def __torch_dispatch__(
        self, operation: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operation.is_view:
            return operation(*args, **kwargs)
        if operation is torch.ops.aten.copy_.default and (args[0].is_meta or args[1].is_meta):
            # On the meta device a copy takes any shape. This raises as a real one would.
            args[1].expand(args[0].shape)
            self._note(args[0], self.writes_to(args[1]).sources)
            return args[0]
        if operation.namespace != "aten":
            # A kernel of SGLang's, or a collective for which other ranks would wait.
            raise NeedsDataError(f"it calls {operation}")
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        target = kwargs.get("out", args[0]) if operation._schema.is_mutable else None
        is_protected = target is not None and _storage_id(target) in self._real_storages
        if not is_protected and not any(each.is_meta for each in tensors):
            return operation(*args, **kwargs)
        read = [each for each in tensors if each is not target]
        sources = {name for each in read for name in self.writes_to(each).sources}
        if operation is torch.ops.aten._local_scalar_dense.default:
            self._number_from = sources
            return 1.0 if args[0].is_floating_point() else 1
        result = self._run(operation, args, kwargs)
        if target is None:
            for made in tree_leaves(result):
                if isinstance(made, torch.Tensor):
                    self._note(made, sources)
            return result
        if not read and target.numel() == 1:
            # As in `parameter.fill_(tensor.item())`.
            sources, self._number_from = self._number_from, set()
        self._note(target, sources)
        return target

    @staticmethod
    def _run(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(
            torch.Tensor, lambda each: each if each.is_meta else _without_data(each), (args, kwargs)
        )
        if "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("meta")}
        return operation(*args, **kwargs)

    def _note(self, tensor: Any, sources: set[str]) -> None:
        writes = self.writes_to(tensor)
        writes.sources |= sources
        (writes.loaded if sources else writes.padded).add(_region(tensor))


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """Keeps the loader on this thread, where the recorder sees it, and off the accelerator."""
    thread, submit = threading.current_thread(), ThreadPoolExecutor.submit

    def run_at_once(pool: Any, job: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if threading.current_thread() is not thread:
            return submit(pool, job, *args, **kwargs)
        done: Future[Any] = Future()
        done.set_result(job(*args, **kwargs))
        return done

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(ThreadPoolExecutor, "submit", run_at_once))
        if triton := sys.modules.get("triton.runtime.jit"):
            # It would launch a kernel on null pointers.
            refusal = NeedsDataError("it launches a Triton kernel")
            stack.enter_context(mock.patch.object(triton.JITFunction, "run", side_effect=refusal))
        # Loaders warn of each tensor that they skip.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        yield
