"""Calls that get exactly one reply, from the request manager or from the supervisor."""

import math
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from smg_grpc_servicer.errors import Code, RequestError
from smg_grpc_servicer.ipc.files import Files
from smg_grpc_servicer.ipc.work import Cancel, Embed, Generate, Rows
from smg_grpc_servicer.logs.lines import level_named

PauseMode = Literal["in_place", "retract", "abort"]


class Control(msgspec.Struct, tag=True):
    """An operation that every scheduler takes part in."""

    # Seconds for which it may block a rank, unless --control-timeout is less.
    budget: ClassVar[float] = 60.0
    every_stage_replies: ClassVar[bool] = False

    def longest_wait(self, budget: float) -> float:
        """Its budget, and the time for which it may first wait for requests to end."""
        return budget

    def overdue(self, seconds: float) -> RequestError:
        message = f"{type(self).__name__} did not finish on every rank within {seconds:g} s"
        return RequestError("DEADLINE_EXCEEDED", message)


def _check_line(name: str, text: str | None, longest: int) -> None:
    """Such text goes into reasons, labels and log lines."""
    if text and not (text.isprintable() and len(text) <= longest):
        raise ValueError(f"{name} must be one line of at most {longest} characters")


class Adapter(msgspec.Struct):
    lora_id: str
    lora_name: str
    lora_path: str
    pinned: bool


class Gate(msgspec.Struct, frozen=True, tag=True):
    """Which requests an engine starts. Workers hear of it too, in order with their rows."""

    # Who waits. Under "new", a request that an earlier engine has had still starts.
    stops: Literal["none", "new", "all"] = "all"
    # An engine is warmed, and tries its suspects, before it is paused again.
    passes_warmups: bool = True
    # Why no client's request can run on these weights.
    obstacle: str = ""
    # A number for the weights, which changes unless tokens of the last ones may be continued.
    weights: int = 0
    # By lora_id, each adapter that requests may use, and a number of the same series.
    adapters: dict[str, tuple[Adapter, int]] = {}
    # By lora_id, and under "" without an adapter, the weights ids that are known.
    weights_ids: dict[str, str] = {}

    def number_for(self, lora_id: str | None) -> int:
        """Numbers only rise, so this one changes with the weights and with the adapter."""
        adapter = self.adapters.get(lora_id or "")
        return max(self.weights, adapter[1]) if adapter else self.weights


class Abort(msgspec.Struct, tag=True):
    # Seconds to wait for a scheduler's last output: a step or two.
    patience: ClassVar[float] = 1.0

    caller_id: str


class FlushCache(Control):
    timeout: float

    def longest_wait(self, budget: float) -> float:
        return budget + self.timeout


class StartProfile(Control):
    """The fields have the names of SGLang's ProfileReq and of its HTTP route."""

    budget = 600.0

    output_dir: Annotated[
        str | None, Meta(description="a folder below the server's SGLANG_TORCH_PROFILER_DIR")
    ] = None
    start_step: Annotated[int | None, Meta(description="the forward step to begin at")] = None
    num_steps: Annotated[int | None, Meta(description="stop after this many steps")] = None
    activities: Annotated[list[str] | None, Meta(description="as CPU or GPU; repeatable")] = None
    with_stack: Annotated[bool | None, Meta(description="record Python's stacks")] = None
    record_shapes: Annotated[bool | None, Meta(description="record tensors' shapes")] = None
    profile_by_stage: Annotated[bool, Meta(description="trace prefill and decode apart")] = False
    merge_profiles: Annotated[bool, Meta(description="join the ranks' traces")] = False
    profile_prefix: Annotated[str | None, Meta(description="the start of each file's name")] = None
    profile_stages: Annotated[list[str] | None, Meta(description="stages; repeatable")] = None

    def __post_init__(self) -> None:
        # A scheduler meets these only when it writes its trace, and crashes.
        for name, lowest in (("start_step", 0), ("num_steps", 1)):
            if (value := getattr(self, name)) is not None and not lowest <= value < 2**31:
                raise ValueError(f"{name} must be from {lowest} to {2**31 - 1}, not {value}")
        if self.profile_by_stage and self.num_steps is None:
            raise ValueError("profile_by_stage needs num_steps")
        prefix = self.profile_prefix or ""
        if "/" in prefix or "\0" in prefix or len(prefix.encode()) > 100:
            raise ValueError("profile_prefix must be a file name of at most 100 bytes")
        _check_line("output_dir", self.output_dir, 1000)


class StopProfile(Control):
    budget = 600.0


_LoraName = Annotated[str, Meta(min_length=1, max_length=4096, description="the adapter's name")]


class LoadAdapter(Control):
    budget = 300.0

    lora_name: _LoraName
    lora_path: Annotated[
        str,
        Meta(min_length=1, max_length=4096, description="a folder on the server, or a hub name"),
    ]
    lora_id: Annotated[
        str, Meta(max_length=4096, description="what requests call it (default: its name)")
    ] = ""
    pinned: Annotated[bool, Meta(description="keep it on the accelerator")] = False

    @property
    def adapter(self) -> Adapter:
        return Adapter(self.lora_id or self.lora_name, self.lora_name, self.lora_path, self.pinned)


class UnloadAdapter(Control):
    budget = 300.0

    lora_name: _LoraName
    lora_id: Annotated[str, Meta(max_length=4096, description="only if it has this id")] = ""


class Pause(Control):
    mode: Annotated[
        PauseMode,
        Meta(description="keep running requests with their KV cache, or without it, or end them"),
    ] = "in_place"

    def longest_wait(self, budget: float) -> float:
        return 2 * budget


class Continue(Control):
    torch_empty_cache: Annotated[bool, Meta(description="first free unused GPU memory")] = True


class UpdateWeights(Control):
    budget = math.inf
    every_stage_replies = True

    model_path: Annotated[str, Meta(min_length=1, description="a folder on the server")]
    load_format: Annotated[str | None, Meta(description="if not the server's")] = None
    weight_version: Annotated[str | None, Meta(description="a name for these weights")] = None
    abort_all_requests: Annotated[bool, Meta(description="end running requests first")] = False
    flush_cache: Annotated[bool, Meta(description="drop what the old weights computed")] = True
    keep_pause: Annotated[bool, Meta(description="leave the server paused")] = False
    recapture_cuda_graph: Annotated[bool, Meta(description="capture CUDA graphs anew")] = False

    def __post_init__(self) -> None:
        _check_line("model_path", self.model_path, 1000)
        _check_line("load_format", self.load_format, 100)
        _check_line("weight_version", self.weight_version, 200)

    def longest_wait(self, budget: float) -> float:
        return 2 * budget


class CheckWeights(Control):
    """Asks whether an update's tensors fit, and changes nothing."""

    budget = math.inf
    every_stage_replies = True

    model_path: str
    load_format: str | None


class ContinueForTrial(Continue):
    """Lets only a trial of new weights run."""


class SetLogLevel(Control):
    log_level: Annotated[str | None, Meta(description="as debug, info or warning")] = None
    log_requests: Annotated[bool | None, Meta(description="log each request as it ends")] = None
    log_requests_level: Annotated[
        Literal[0, 1, 2, 3] | None, Meta(description="1 adds sampling, 2 some tokens, 3 all")
    ] = None
    log_requests_format: Literal["text", "json"] | None = None

    def __post_init__(self) -> None:
        try:
            self.log_level = None if self.log_level is None else level_named(self.log_level)
        except ValueError as error:
            raise ValueError(f"log_level {error}") from None


class Cordon(msgspec.Struct, tag=True):
    reason: Annotated[str, Meta(description="for whoever finds the server unready")] = ""
    wait: Annotated[
        float, Meta(ge=0, le=86_400, description="seconds to wait until no request is left")
    ] = 0.0

    def __post_init__(self) -> None:
        _check_line("reason", self.reason, 200)


class Uncordon(msgspec.Struct, tag=True):
    pass


class RestartEngine(msgspec.Struct, tag=True):
    pass


class ReadHistory(msgspec.Struct, tag=True):
    pass


class ListAdapters(msgspec.Struct, tag=True):
    pass


class SeekKvEvents(msgspec.Struct, tag=True):
    last_sequence: int


class ReadKvEvents(msgspec.Struct, tag=True):
    position: int


class AbortBegun(msgspec.Struct, tag=True):
    """Ends all requests but the new ones that wait at the gate."""


class Check(msgspec.Struct, tag=True):
    """Whether the engine could do this. The result of an update's has its files."""

    operation: Pause | UpdateWeights


class Survey(msgspec.Struct, tag=True):
    model_path: str


class LoadWeights(msgspec.Struct, tag=True):
    update: UpdateWeights
    # As they were when they were checked, or first loaded.
    files: Files
    # These weights have been served before, and no others will do.
    is_restore: bool = False
    # Whether requests that have begun may go on under them.
    may_mix: bool = False


class KvSnapshotPart(msgspec.Struct, array_like=True):
    """The fields of the router's KvSnapshotChunk."""

    index: int
    count: int
    blocks: int
    unknown_before: int


class KvBatch(msgspec.Struct, array_like=True):
    dp_rank: int
    sequence: int
    # As SGLang published it. In a snapshot, a serialized KvEventBatch.
    payload: bytes
    snapshot: KvSnapshotPart | None = None


# What goes through the supervisor.
AdminOperation = (
    Cordon | Uncordon | Pause | Continue | UpdateWeights | SetLogLevel | RestartEngine
) | (StartProfile | StopProfile | LoadAdapter | UnloadAdapter)
# What brings an engine nearer to the wanted state.
Step = (
    Gate | AbortBegun | Pause | Continue | LoadWeights | LoadAdapter | UnloadAdapter | SetLogLevel
)
Operation = (AdminOperation | Step | Check | Survey | ReadHistory) | (
    FlushCache | Abort | ListAdapters | SeekKvEvents | ReadKvEvents
)


class Call(msgspec.Struct, tag=True):
    id: int
    operation: Operation


class Result(msgspec.Struct, omit_defaults=True):
    success: bool = True
    message: str = ""
    # Set when the call ends with a status in place of a response.
    code: Code | None = None
    adapters: list[Adapter] = []
    kv_batches: list[KvBatch] = []
    kv_position: int = 0
    # Of a failed update: a rank may have other weights than before.
    is_damaged: bool = False
    # Of a failed update: it was refused before any load began.
    is_untouched: bool = False
    # Of a step: nothing was done, since requests are in its way.
    is_early: bool = False
    # Of what was checked, or of what the engine now holds.
    files: Files | None = None
    # Of a failed update: it has loaded, and some weights are NaN or infinite.
    is_not_finite: bool = False
    # A serialized smg.servicer.v1.History.
    history: bytes = b""

    @classmethod
    def of_error(cls, error: RequestError) -> "Result":
        return cls(success=False, message=error.message, code=error.code)


class Reply(msgspec.Struct, tag=True):
    id: int
    result: Result


class Identify(msgspec.Struct, tag=True):
    """A worker's first message."""

    # So that its image segments can be removed when it dies.
    segment_prefix: str
    serial: int = 0


ToManager: Any = Generate | Embed | Cancel | Call | Identify
FromManager: Any = Rows | Reply | Gate
