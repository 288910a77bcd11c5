"""What the supervisor hears from the other processes, and what it tells them."""

from typing import Any, Literal

import msgspec

from smg_grpc_servicer.health.evidence import Load, RankEvidence
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.stats import RequestStats

WarmupState = Literal["pending", "queued", "running", "done", "skipped", "failed"]


class Warmup(msgspec.Struct):
    state: WarmupState = "pending"
    queue_wait_seconds: float = 0.0
    start_time_seconds: float = 0.0
    duration_seconds: float = 0.0
    steps_done: int = 0
    steps_total: int = 0
    error: str = ""
    steps_run: list[str] = []
    steps_skipped: list[str] = []

    @property
    def is_warm(self) -> bool:
        return self.state in ("done", "skipped")


class EngineProcess(msgspec.Struct, tag=True):
    """A scheduler, or the data-parallel controller, exists. Its death ends the server."""

    role: Literal["scheduler", "controller"]
    name: str
    pid: int
    dp_rank: int | None = None


class EngineLoaded(msgspec.Struct, tag=True):
    facts: EngineFacts


class EngineReport(msgspec.Struct, tag=True):
    sent_at: float
    ranks: list[RankEvidence]
    pending_requests: int
    dropped_log_lines: int = 0


class Failure(msgspec.Struct, tag=True):
    cause: str


class Hello(msgspec.Struct, tag=True):
    pid: int


class WorkerReport(msgspec.Struct, tag=True):
    listening: bool
    accepting: bool
    in_flight: int
    warmup: Warmup
    # What happened since the last report.
    stats: RequestStats | None
    dropped_log_lines: int = 0
    # Of the samples that have no token yet.
    prefill_pending_tokens: int = 0
    has_streams: bool = False


class Welcome(msgspec.Struct, tag=True):
    number: int
    # A worker that joins a server at work stays off the serving port until it is warm.
    listen_when_warm: bool
    warm_engine_shapes: bool
    take_warmup_lock: bool
    segments_swept: int


class Bulletin(msgspec.Struct, tag=True):
    sent_at: float
    # A serialized smg.servicer.v1.ServerStatus.
    status: bytes
    # Why new requests are refused; empty while they are taken.
    refusal: str
    # Each rank's newest load sample that is still fresh, and when it was first seen.
    loads: list[tuple[Load, float]]
    signal_at: float | None
    in_flight: int
    started_at: float
    # As in a WorkerReport, over all workers.
    prefill_pending_tokens: int = 0
    has_streams: bool = False


class Warmed(msgspec.Struct, tag=True):
    """For the request manager, when the server begins to serve."""


class Stop(msgspec.Struct, tag=True):
    reason: str


ToSupervisor: Any = EngineProcess | EngineLoaded | EngineReport | Failure | Hello | WorkerReport
FromSupervisor: Any = Welcome | EngineLoaded | Bulletin | Warmed | Stop
