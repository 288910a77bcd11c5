from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetWarmupStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetShmNamespaceRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetHistoryRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ServerStatus(_message.Message):
    __slots__ = ("instance_id", "phase", "phase_age_seconds", "verdicts", "ranks", "warmup", "processes", "model", "health_port", "metrics_port", "recovery", "requests_in_flight", "oldest_request_age_seconds", "cordoned", "paused", "weight_version", "admin_socket", "weights_id", "timeouts", "disabled_patches")
    INSTANCE_ID_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    PHASE_AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    WARMUP_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    HEALTH_PORT_FIELD_NUMBER: _ClassVar[int]
    METRICS_PORT_FIELD_NUMBER: _ClassVar[int]
    RECOVERY_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    OLDEST_REQUEST_AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CORDONED_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    ADMIN_SOCKET_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUTS_FIELD_NUMBER: _ClassVar[int]
    DISABLED_PATCHES_FIELD_NUMBER: _ClassVar[int]
    instance_id: str
    phase: str
    phase_age_seconds: float
    verdicts: _containers.RepeatedCompositeFieldContainer[Verdict]
    ranks: _containers.RepeatedCompositeFieldContainer[Rank]
    warmup: WarmupStatus
    processes: _containers.RepeatedCompositeFieldContainer[Process]
    model: str
    health_port: int
    metrics_port: int
    recovery: RecoveryStatus
    requests_in_flight: int
    oldest_request_age_seconds: float
    cordoned: bool
    paused: str
    weight_version: str
    admin_socket: str
    weights_id: str
    timeouts: Timeouts
    disabled_patches: _containers.RepeatedCompositeFieldContainer[DisabledPatch]
    def __init__(self, instance_id: _Optional[str] = ..., phase: _Optional[str] = ..., phase_age_seconds: _Optional[float] = ..., verdicts: _Optional[_Iterable[_Union[Verdict, _Mapping]]] = ..., ranks: _Optional[_Iterable[_Union[Rank, _Mapping]]] = ..., warmup: _Optional[_Union[WarmupStatus, _Mapping]] = ..., processes: _Optional[_Iterable[_Union[Process, _Mapping]]] = ..., model: _Optional[str] = ..., health_port: _Optional[int] = ..., metrics_port: _Optional[int] = ..., recovery: _Optional[_Union[RecoveryStatus, _Mapping]] = ..., requests_in_flight: _Optional[int] = ..., oldest_request_age_seconds: _Optional[float] = ..., cordoned: _Optional[bool] = ..., paused: _Optional[str] = ..., weight_version: _Optional[str] = ..., admin_socket: _Optional[str] = ..., weights_id: _Optional[str] = ..., timeouts: _Optional[_Union[Timeouts, _Mapping]] = ..., disabled_patches: _Optional[_Iterable[_Union[DisabledPatch, _Mapping]]] = ...) -> None: ...

class DisabledPatch(_message.Message):
    __slots__ = ("name", "cost")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    name: str
    cost: str
    def __init__(self, name: _Optional[str] = ..., cost: _Optional[str] = ...) -> None: ...

class Timeouts(_message.Message):
    __slots__ = ("restart_seconds", "resume_seconds", "warmup_seconds", "control_seconds")
    RESTART_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RESUME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WARMUP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CONTROL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    restart_seconds: float
    resume_seconds: float
    warmup_seconds: float
    control_seconds: float
    def __init__(self, restart_seconds: _Optional[float] = ..., resume_seconds: _Optional[float] = ..., warmup_seconds: _Optional[float] = ..., control_seconds: _Optional[float] = ...) -> None: ...

class History(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[Event]
    def __init__(self, events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("time_seconds", "kind", "summary", "reason", "duration_seconds", "ongoing")
    TIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    DURATION_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ONGOING_FIELD_NUMBER: _ClassVar[int]
    time_seconds: float
    kind: str
    summary: str
    reason: str
    duration_seconds: float
    ongoing: bool
    def __init__(self, time_seconds: _Optional[float] = ..., kind: _Optional[str] = ..., summary: _Optional[str] = ..., reason: _Optional[str] = ..., duration_seconds: _Optional[float] = ..., ongoing: _Optional[bool] = ...) -> None: ...

class RecoveryStatus(_message.Message):
    __slots__ = ("restarts", "restarts_allowed", "restarts_left", "last_cause", "standby", "requests_held", "requests_quarantined", "step", "step_seconds", "step_usual_seconds", "suspects_untried")
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_ALLOWED_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_LEFT_FIELD_NUMBER: _ClassVar[int]
    LAST_CAUSE_FIELD_NUMBER: _ClassVar[int]
    STANDBY_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_HELD_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_QUARANTINED_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEP_USUAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SUSPECTS_UNTRIED_FIELD_NUMBER: _ClassVar[int]
    restarts: int
    restarts_allowed: int
    restarts_left: int
    last_cause: str
    standby: str
    requests_held: int
    requests_quarantined: int
    step: str
    step_seconds: float
    step_usual_seconds: float
    suspects_untried: int
    def __init__(self, restarts: _Optional[int] = ..., restarts_allowed: _Optional[int] = ..., restarts_left: _Optional[int] = ..., last_cause: _Optional[str] = ..., standby: _Optional[str] = ..., requests_held: _Optional[int] = ..., requests_quarantined: _Optional[int] = ..., step: _Optional[str] = ..., step_seconds: _Optional[float] = ..., step_usual_seconds: _Optional[float] = ..., suspects_untried: _Optional[int] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("service", "serving", "reason")
    SERVICE_FIELD_NUMBER: _ClassVar[int]
    SERVING_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    service: str
    serving: bool
    reason: str
    def __init__(self, service: _Optional[str] = ..., serving: _Optional[bool] = ..., reason: _Optional[str] = ...) -> None: ...

class Rank(_message.Message):
    __slots__ = ("dp_rank", "state", "reason", "signal_age_seconds", "progress_age_seconds", "load")
    DP_RANK_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    dp_rank: int
    state: str
    reason: str
    signal_age_seconds: float
    progress_age_seconds: float
    load: RankLoad
    def __init__(self, dp_rank: _Optional[int] = ..., state: _Optional[str] = ..., reason: _Optional[str] = ..., signal_age_seconds: _Optional[float] = ..., progress_age_seconds: _Optional[float] = ..., load: _Optional[_Union[RankLoad, _Mapping]] = ...) -> None: ...

class RankLoad(_message.Message):
    __slots__ = ("running_requests", "waiting_requests", "token_usage", "age_seconds")
    RUNNING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    WAITING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_USAGE_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    running_requests: int
    waiting_requests: int
    token_usage: float
    age_seconds: float
    def __init__(self, running_requests: _Optional[int] = ..., waiting_requests: _Optional[int] = ..., token_usage: _Optional[float] = ..., age_seconds: _Optional[float] = ...) -> None: ...

class Process(_message.Message):
    __slots__ = ("role", "name", "pid")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    role: str
    name: str
    pid: int
    def __init__(self, role: _Optional[str] = ..., name: _Optional[str] = ..., pid: _Optional[int] = ...) -> None: ...

class WarmupStatus(_message.Message):
    __slots__ = ("workers",)
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.RepeatedCompositeFieldContainer[WorkerWarmup]
    def __init__(self, workers: _Optional[_Iterable[_Union[WorkerWarmup, _Mapping]]] = ...) -> None: ...

class WorkerWarmup(_message.Message):
    __slots__ = ("worker", "state", "queue_wait_seconds", "start_time_seconds", "duration_seconds", "steps_done", "steps_total", "error", "steps_run", "steps_skipped")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    QUEUE_WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    START_TIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DURATION_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEPS_DONE_FIELD_NUMBER: _ClassVar[int]
    STEPS_TOTAL_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    STEPS_RUN_FIELD_NUMBER: _ClassVar[int]
    STEPS_SKIPPED_FIELD_NUMBER: _ClassVar[int]
    worker: int
    state: str
    queue_wait_seconds: float
    start_time_seconds: float
    duration_seconds: float
    steps_done: int
    steps_total: int
    error: str
    steps_run: _containers.RepeatedScalarFieldContainer[str]
    steps_skipped: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, worker: _Optional[int] = ..., state: _Optional[str] = ..., queue_wait_seconds: _Optional[float] = ..., start_time_seconds: _Optional[float] = ..., duration_seconds: _Optional[float] = ..., steps_done: _Optional[int] = ..., steps_total: _Optional[int] = ..., error: _Optional[str] = ..., steps_run: _Optional[_Iterable[str]] = ..., steps_skipped: _Optional[_Iterable[str]] = ...) -> None: ...

class ShmNamespace(_message.Message):
    __slots__ = ("pid_namespace", "pid", "args_segment", "shm_namespace_id", "size_bytes", "free_bytes", "segments_owned", "segments_swept")
    PID_NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    ARGS_SEGMENT_FIELD_NUMBER: _ClassVar[int]
    SHM_NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_OWNED_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_SWEPT_FIELD_NUMBER: _ClassVar[int]
    pid_namespace: int
    pid: int
    args_segment: str
    shm_namespace_id: str
    size_bytes: int
    free_bytes: int
    segments_owned: int
    segments_swept: int
    def __init__(self, pid_namespace: _Optional[int] = ..., pid: _Optional[int] = ..., args_segment: _Optional[str] = ..., shm_namespace_id: _Optional[str] = ..., size_bytes: _Optional[int] = ..., free_bytes: _Optional[int] = ..., segments_owned: _Optional[int] = ..., segments_swept: _Optional[int] = ...) -> None: ...
