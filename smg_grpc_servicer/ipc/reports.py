"""What the supervisor hears from the other processes, and what it tells them."""

from typing import Any, Literal

import msgspec

from smg_grpc_servicer.health.engine_run import How
from smg_grpc_servicer.health.evidence import Load, RankEvidence
from smg_grpc_servicer.health.time_limits import TimeLimits
from smg_grpc_servicer.ipc.batch_record import InHand
from smg_grpc_servicer.ipc.calls import Adapter, SetLogLevel
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.files import Files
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


class FromEngine(msgspec.Struct, tag=True, kw_only=True):
    # The sender's run. The supervisor drops what comes from any but the current one.
    run: int = 0


class EngineProcess(FromEngine):
    """A scheduler, or the data-parallel controller, exists. Its death ends the engine."""

    role: Literal["scheduler", "controller"]
    name: str
    pid: int
    dp_rank: int | None = None


class KeepsRecord(FromEngine):
    """Where to open a process's BatchRecord."""

    path: str
    dp_rank: int | None


class TookOver(FromEngine):
    """All of the engine's waiting processes have heard of the handover."""


class WeightsCached(FromEngine):
    """The weight cache daemon has loaded these."""

    files: Files


class ReadingFiles(FromEngine):
    """The load begins. Hashing beside it finds the files in the page cache."""

    files: Files


class EngineLoaded(FromEngine):
    facts: EngineFacts
    files: Files
    # Those of --lora-paths.
    adapters: list[tuple[Adapter, Files]]


class EngineReport(FromEngine):
    sent_at: float
    ranks: list[RankEvidence]
    pending_requests: int
    dropped_log_lines: int
    # Samples that the schedulers have.
    begun: int
    # Those of them that wait here, for the prefill of their request's first sample.
    behind_siblings: int
    # The names of adapters that the gate no longer admits, and that requests still use.
    adapters_in_use: list[str]


class EngineFailure(FromEngine):
    cause: str


class ControlEnded(FromEngine):
    """For the history, of a call that did not pass through the supervisor."""

    name: str
    seconds: float
    failure: str


class AwaitingHandover(msgspec.Struct, tag=True):
    """A request manager has imported all it needs. The answer comes once no other engine exists.

    Until then it is repeated, to show that the sender and its spares still run.
    """

    pid: int


class Handover(msgspec.Struct, tag=True):
    is_restart: bool
    # What the weight cache daemon holds, whatever is on the disk by now.
    cached: Files | None


class EngineRestored(msgspec.Struct, tag=True):
    """For workers: this run is theirs to warm up."""

    run: int
    facts: EngineFacts
    warmup_timeout: float


class EngineLost(msgspec.Struct, tag=True):
    run: int
    cause: str
    # By scheduler id, what was in hand at the end.
    batch: dict[str, InHand]
    how: How
    # The earlier runs whose ends have been laid to a request.
    explained_runs: list[int]


class Conviction(msgspec.Struct, tag=True):
    caller_id: str
    fingerprint: bytes
    # The runs whose ends led to it.
    runs: list[int]


class KilledOnTrial(msgspec.Struct, tag=True):
    """A suspect was alone at a kill. One more convicts it."""


class BlankFailed(msgspec.Struct, tag=True):
    """The engine has failed on a request of our own."""

    samples: int
    tokens: int


Finding = Conviction | KilledOnTrial | BlankFailed


class AbortInWorkers(msgspec.Struct, tag=True):
    """For requests that no request manager can end. The supervisor passes it to every worker."""

    # None stands for all that an earlier engine has had.
    caller_id: str | None


class Release(msgspec.Struct):
    """An order to end requests with UNAVAILABLE."""

    reason: str
    only_unsent: bool = False
    # Scheduler ids of those that stay.
    spared: list[str] = []


class WorkerFailure(msgspec.Struct, tag=True):
    cause: str


class Hello(msgspec.Struct, tag=True):
    pid: int
    # Where to open its Ledger.
    ledger_path: str


class WorkerReport(msgspec.Struct, tag=True):
    listening: bool
    # When the newest bulletin that it follows was sent.
    bulletin_at: float
    in_flight: int
    warmup: Warmup
    # What happened since the last report.
    stats: RequestStats | None
    # Since it started, in the order of OUTCOMES.
    outcomes: list[int]
    dropped_log_lines: int = 0
    # Of the samples that have no token yet.
    prefill_pending_tokens: int = 0
    has_streams: bool = False
    # The run that `warmup` is about.
    run: int | None = None
    # Requests that wait for a restart, and how many of them are yet to be run apart.
    held: int = 0
    untried: int = 0
    # New requests that wait for a restart, and their samples.
    queued: int = 0
    queued_samples: int = 0
    # The last run whose loss it has judged. Any finding has come before this.
    lost_run: int | None = None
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
    limits: TimeLimits | None = None
    # By worker, as in its report.
    queued_samples: dict[int, int] = {}
    release: Release | None = None
    is_recovering: bool = False
    # After a restart: which worker now runs its suspects alone, or that all requests may go on.
    trying: int | None = None
    resumes: bool = False
    quarantined: list[bytes] = []
    # Fields of GetModelInfoResponse that an update has changed.
    model_info: dict[str, Any] = {}
    logging: SetLogLevel | None = None
    is_gated: bool = False
    # Requests stand still: in a pause, a restart, or a step that is far too long.
    is_stuck: bool = False
    is_draining: bool = False
    # The file whose lock lets one worker warm up at a time, if there are several.
    warmup_lock: str | None = None


class Warmed(msgspec.Struct, tag=True):
    """For the request manager, when warm-up is over."""


class Stop(msgspec.Struct, tag=True):
    reason: str
    # An operator has asked for it, and nothing has failed.
    is_orderly: bool = False


ToSupervisor: Any = (
    (EngineProcess | ReadingFiles | EngineLoaded | EngineReport | EngineFailure | ControlEnded)
    | (KeepsRecord | TookOver | WeightsCached)
    | (Hello | WorkerReport | Finding | AbortInWorkers | WorkerFailure)
    | AwaitingHandover
)
FromSupervisor: Any = (
    Welcome | EngineRestored | EngineLost | Bulletin | AbortInWorkers | Warmed | Stop | TimeLimits
)
