"""What the supervisor hears from the other processes, and what it tells them."""

from typing import Any, Literal

import msgspec

from smg_grpc_servicer.health.evidence import Load, RankEvidence
from smg_grpc_servicer.ipc.calls import Adapter, SetLogLevel, UpdateWeights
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
    """A scheduler, or the data-parallel controller, exists. Its death ends the engine."""

    role: Literal["scheduler", "controller"]
    name: str
    pid: int
    dp_rank: int | None = None
    # Here and below: the sender's process group, which tells one engine from the next.
    group: int = 0


class EngineLoaded(msgspec.Struct, tag=True):
    facts: EngineFacts
    group: int = 0
    # For workers: how many engines came before this one.
    number: int = 0


class EngineReport(msgspec.Struct, tag=True):
    sent_at: float
    ranks: list[RankEvidence]
    pending_requests: int
    dropped_log_lines: int = 0
    group: int = 0
    # New requests wait in the request manager.
    is_gated: bool = False


class ControlEnded(msgspec.Struct, tag=True):
    """For the history, of a call that did not pass through the supervisor."""

    name: str
    seconds: float
    failure: str


class Steered(msgspec.Struct):
    """What operators have done to an engine."""

    # Empty, or the mode.
    pause: str = ""
    # The newest update that succeeded.
    weights: UpdateWeights | None = None
    # Why the weights cannot be trusted. A new engine loads them afresh.
    damage: str = ""


class Carryover(msgspec.Struct, tag=True):
    """What callers have changed in an engine. The supervisor keeps it for the next one."""

    # None stands for those of --lora-paths.
    adapters: list[Adapter] | None = None
    # By the path of the model or of an adapter, what its files were like when they were loaded.
    stamps: dict[str, str] = {}
    steered: Steered = msgspec.field(default_factory=Steered)

    @property
    def is_from_an_engine(self) -> bool:
        return self.adapters is not None


class AwaitingHandover(msgspec.Struct, tag=True):
    """A request manager has imported all it needs. The answer, at its turn, is a Carryover."""

    group: int


class EngineLost(msgspec.Struct, tag=True):
    cause: str
    # The scheduler ids of what was in hand at the end.
    batch: list[str]
    # `killed` is by a signal from outside, and `asked` by an operator.
    how: Literal["crashed", "killed", "asked"]


class Blame(msgspec.Struct, tag=True):
    caller_id: str
    fingerprint: bytes


class AbortHeld(msgspec.Struct, tag=True):
    """An Abort while there is no request manager. The supervisor passes it to every worker."""

    caller_id: str


class Release(msgspec.Struct):
    """An order to end requests with UNAVAILABLE."""

    reason: str
    only_unsent: bool = False
    # Scheduler ids of those that stay.
    spared: list[str] = []


class Failure(msgspec.Struct, tag=True):
    cause: str
    group: int = 0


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
    # The engine that `warmup` is about.
    engine: int = 0
    # Requests that wait for a restart, and how many of them are yet to be run apart.
    held: int = 0
    untried: int = 0
    # Samples that need more from an engine, and when the oldest request came.
    unfinished: int = 0
    oldest_at: float | None = None
    # Requests that it has ended for want of an engine, since one was last serving.
    lost: int = 0


class Welcome(msgspec.Struct, tag=True):
    number: int
    # A worker that joins a server at work stays off the serving port until it is warm.
    listen_when_warm: bool
    warm_engine_shapes: bool
    segments_swept: int
    # Unlike `number`, a replacement gets a new one.
    serial: int = 0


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
    release: Release | None = None
    is_recovering: bool = False
    # After a restart: whose turn it is to run suspects apart, or that all requests may go on.
    trying: int | None = None
    resumes: bool = False
    quarantined: list[bytes] = []
    # Fields of GetModelInfoResponse that an update has changed.
    model_info: dict[str, Any] = {}
    logging: SetLogLevel | None = None
    is_gated: bool = False
    is_draining: bool = False
    # The file at which workers take turns, if there are several.
    warmup_lock: str | None = None


class Warmed(msgspec.Struct, tag=True):
    """For the request manager, when warm-up is over."""


class Stop(msgspec.Struct, tag=True):
    reason: str


FromEngine = EngineProcess | EngineLoaded | EngineReport | Failure
FromWorker = Hello | WorkerReport | Blame | AbortHeld
ToSupervisor: Any = FromEngine | FromWorker | Carryover | AwaitingHandover | ControlEnded
FromSupervisor: Any = Welcome | EngineLoaded | EngineLost | Bulletin | AbortHeld | Warmed | Stop
