"""The seam between the request manager and an engine."""

from collections.abc import Callable
from typing import Protocol

from smg_grpc_servicer.health.evidence import Load
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.calls import Adapter, Control, Result
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.files import Files
from smg_grpc_servicer.ipc.work import Detail, Embed, Generate

# A request id and its new tokens.
EngineRow = tuple[str, list[int], Detail | None]


class EngineEvents(Protocol):
    def on_rows(self, dp_rank: int | None, rows: list[EngineRow]) -> None: ...

    def on_health_signal(self, rid: str | None, echo: str | None) -> None:
        """A HealthCheckOutput. `echo` is the id of the probe that caused it."""

    def on_control_reply(self, call_id: str | None, result: Result) -> None: ...

    def on_kv_events(self, dp_rank: int, sequence: int, payload: bytes) -> None: ...


class Engine(Protocol):
    facts: EngineFacts
    # Of the model that it has started with.
    files: Files
    preloaded_adapters: list[Adapter]
    publishes_kv_events: bool

    def start(self, events: EngineEvents) -> None:
        """Deliver output from the running event loop, from now on."""

    def submit(self, rid: str, work: Generate | Embed, sample: int) -> None:
        """Raises RequestError if the engine would not take it."""

    def abort(self, rid: str) -> None: ...

    def forget(self, rid: str) -> None:
        """The request has ended, for whatever reason."""

    def probe(self, rid: str, dp_rank: int) -> None: ...

    def control(self, call_id: str, operation: Control) -> None:
        """Every rank replies once."""

    def check(self, operation: Control) -> None:
        """Raises RequestError if it must not reach a scheduler. It may read files."""

    def read_loads(self) -> list[Load | None]:
        """Each rank's newest sample. Never blocks."""

    def freeze_heaps(self) -> None:
        """Warm-up is over. Spare the schedulers' garbage collections all that exists now."""

    def shut_down(self) -> None:
        """Ask the schedulers to exit."""


# Blocks until the model has loaded. Raises FatalError. It calls `wait_for_handover` before it
# takes anything that a running engine holds. Its module also has `cache_weights(instance)`.
Launcher = Callable[[Instance], Engine]
