"""What operators have asked for, and the state that one engine is in. No I/O here.

An admin call changes the wanted state, which outlives every engine. `steps.py` compares the two,
so a new engine is only one that is further from it than usual.

A pause is wanted from the moment that it is asked for. Weights and adapters are wanted only once
an engine has loaded them, and until then they are an order. So one that crashes an engine is
never given to the next.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import asdict, replace

from smg_grpc_servicer.ipc import calls
from smg_grpc_servicer.ipc.calls import Adapter, Gate, Result, Step
from smg_grpc_servicer.ipc.files import Files
from smg_grpc_servicer.ipc.reports import EngineLoaded

_UNNAMED = ("", "default")


@dataclass
class Weights:
    files: Files
    # As in a Gate.
    number: int
    version: str
    # None for those of the command line.
    update: calls.UpdateWeights | None = None


@dataclass
class WantedAdapter:
    adapter: Adapter
    files: Files
    number: int


@dataclass(eq=False)
class Order:
    operation: calls.UpdateWeights | calls.LoadAdapter | calls.UnloadAdapter
    # For an update: its files once they have passed their check, and for how long it may wait.
    files: Files | None = None
    patience: float = 0.0
    given_at: float = 0.0
    outcome: Result | None = None


@dataclass
class Actual:
    """The state that one engine is in. It ends with its run."""

    files: Files
    # By name, each adapter's path.
    adapters: dict[str, str]
    # Why its weights cannot be trusted.
    damage: str = ""
    # The wanted weights' files are not on the disk.
    lacks_files: bool = False
    pause: str = ""
    log_level: str | None = None
    gate: Gate | None = None
    # As in its newest report, and the requests that the workers still hold for it.
    begun: int = 0
    adapters_in_use: list[str] = field(default_factory=list)
    held: int = 0
    # The steps under way, and whose order each is. Only steps of one lane wait for each other.
    busy: dict[str, tuple[Step, Order | None]] = field(default_factory=dict)


class Wanted:
    def __init__(self, id_of: Callable[[Files], str]) -> None:
        """`id_of` gives the weights id of these files, or nothing while that is unknown."""
        self._id_of = id_of
        self.new_number = itertools.count(1).__next__
        # None until the first engine has loaded.
        self.weights: Weights | None = None
        # By lora_id.
        self.adapters: dict[str, WantedAdapter] = {}
        # Empty, or the mode.
        self.pause: calls.PauseMode | Literal[""] = ""
        self.continuing = calls.Continue()
        # Every request that has begun is to end.
        self.aborts = False
        # Empty, or the reason that readiness gives.
        self.cordon = ""
        self.cordoned_at = 0.0
        # The fields that have been set since the start.
        self.logging: calls.SetLogLevel | None = None
        self.orders: list[Order] = []

    @property
    def weights_id(self) -> str:
        return self._id_of(self.weights.files) if self.weights else ""

    def weights_ids(self, lora_ids: Iterable[str]) -> dict[str, str]:
        """As in a Gate. An adapter's is the model's, followed by that of its own files."""
        if not (model := self.weights_id):
            return {}
        own = {lora_id: self._id_of(self.adapters[lora_id].files) for lora_id in lora_ids}
        return {lora_id: f"{model}+{each}" for lora_id, each in own.items() if each} | {"": model}

    def set_cordon(self, reason: str, now: float) -> None:
        if not self.cordon:
            self.cordoned_at = now
        if reason or not self.cordon:
            self.cordon = f"cordoned: {reason}" if reason else "cordoned"

    def set_pause(self, mode: calls.PauseMode) -> None:
        self.pause = mode
        self.aborts |= mode == "abort"

    def end_pause(self, continuing: calls.Continue) -> None:
        self.pause, self.continuing = "", continuing

    def set_logging(self, order: calls.SetLogLevel) -> None:
        given = {name: value for name, value in asdict(order).items() if value is not None}
        self.logging = replace(self.logging or order, **given)

    def order_update(self, update: calls.UpdateWeights, patience: float, now: float) -> Order:
        return self._add(Order(update, patience=patience, given_at=now))

    def on_checked(self, order: Order, result: Result) -> None:
        """No request is aborted for an update that does not fit."""
        if order.outcome is None and not result.success:
            self.close(order, result)
        elif order.outcome is None and isinstance(order.operation, calls.UpdateWeights):
            order.files = result.files
            self.aborts |= order.operation.abort_all_requests

    def order_load(self, load: calls.LoadAdapter, most: int | None) -> Order:
        adapter, order = load.adapter, Order(load)
        loaded = [each.adapter for each in self.adapters.values()]
        changing = [each.operation for each in self.orders]
        changes = [each for each in changing if not isinstance(each, calls.UpdateWeights)]
        if any(_clashes(adapter, each.lora_id, each.lora_name) for each in loaded):
            obstacle = "an adapter with this lora_id or lora_name is loaded"
        elif any(_clashes(adapter, each.lora_id, each.lora_name) for each in changes):
            obstacle = "this lora_id or lora_name is still being loaded or unloaded"
        elif most is not None and len(loaded) + len(changes) >= most:
            # SGLang would evict one, and load it again on use. Our callers expect theirs to stay.
            obstacle = f"{most} adapters are loaded, the --max-loaded-loras; unload one"
        else:
            return self._add(order)
        order.outcome = Result(False, obstacle)
        return order

    def order_unload(self, unload: calls.UnloadAdapter) -> Order:
        for lora_id, each in self.adapters.items():
            if each.adapter.lora_name == unload.lora_name and unload.lora_id in ("", lora_id):
                del self.adapters[lora_id]
                return self._add(Order(replace(unload, lora_id=lora_id)))
        unknown = Result(False, "no loaded adapter has this lora_name and lora_id")
        return Order(unload, outcome=unknown)

    def close(self, order: Order, outcome: Result) -> None:
        self.orders.remove(order)
        order.outcome = outcome

    def meet(self, loaded: EngineLoaded) -> Actual:
        """A new engine has the command line's model and adapters, as their files are now."""
        if self.weights is None:
            version = loaded.facts.model_info.get("weight_version", "")
            self.weights = Weights(loaded.files, self.new_number(), version)
            for adapter, files in loaded.adapters:
                self.adapters[adapter.lora_id] = WantedAdapter(adapter, files, self.new_number())
        weights = self.weights
        # Weights with a name stay those weights. Others are whatever their folder has.
        has_changed = weights.update is None and not self.recognize(loaded.files)
        if has_changed and weights.version in _UNNAMED:
            self.weights = Weights(loaded.files, self.new_number(), weights.version)
        for adapter, files in loaded.adapters:
            self.note_adapter(adapter.lora_name, adapter.lora_path, files)
        return Actual(loaded.files, {each.lora_name: each.lora_path for each, _ in loaded.adapters})

    def recognize(self, files: Files) -> bool:
        """Whether these have the wanted weights. If so, they are the ones to look for next time."""
        assert self.weights is not None
        if self.weights_id and self._id_of(files) == self.weights_id:
            self.weights.files = files
        return files == self.weights.files

    def note_adapter(self, name: str, path: str, files: Files) -> None:
        """An engine has loaded it again."""
        for each in self.adapters.values():
            is_it = (each.adapter.lora_name, each.adapter.lora_path) == (name, path)
            if is_it and each.files != files:
                each.files, each.number = files, self.new_number()

    def _add(self, order: Order) -> Order:
        self.orders.append(order)
        return order


def _clashes(adapter: Adapter, lora_id: str, lora_name: str) -> bool:
    return adapter.lora_id == (lora_id or lora_name) or adapter.lora_name == lora_name
