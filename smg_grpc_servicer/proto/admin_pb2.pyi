from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class AdminResponse(_message.Message):
    __slots__ = ("message",)
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    message: str
    def __init__(self, message: _Optional[str] = ...) -> None: ...

class CordonRequest(_message.Message):
    __slots__ = ("reason", "wait")
    REASON_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    reason: str
    wait: float
    def __init__(self, reason: _Optional[str] = ..., wait: _Optional[float] = ...) -> None: ...

class UncordonRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PauseRequest(_message.Message):
    __slots__ = ("mode",)
    MODE_FIELD_NUMBER: _ClassVar[int]
    mode: str
    def __init__(self, mode: _Optional[str] = ...) -> None: ...

class ContinueRequest(_message.Message):
    __slots__ = ("torch_empty_cache",)
    TORCH_EMPTY_CACHE_FIELD_NUMBER: _ClassVar[int]
    torch_empty_cache: bool
    def __init__(self, torch_empty_cache: _Optional[bool] = ...) -> None: ...

class UpdateWeightsFromDiskRequest(_message.Message):
    __slots__ = ("model_path", "load_format", "weight_version", "abort_all_requests", "flush_cache", "keep_pause", "recapture_cuda_graph")
    MODEL_PATH_FIELD_NUMBER: _ClassVar[int]
    LOAD_FORMAT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    ABORT_ALL_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    FLUSH_CACHE_FIELD_NUMBER: _ClassVar[int]
    KEEP_PAUSE_FIELD_NUMBER: _ClassVar[int]
    RECAPTURE_CUDA_GRAPH_FIELD_NUMBER: _ClassVar[int]
    model_path: str
    load_format: str
    weight_version: str
    abort_all_requests: bool
    flush_cache: bool
    keep_pause: bool
    recapture_cuda_graph: bool
    def __init__(self, model_path: _Optional[str] = ..., load_format: _Optional[str] = ..., weight_version: _Optional[str] = ..., abort_all_requests: _Optional[bool] = ..., flush_cache: _Optional[bool] = ..., keep_pause: _Optional[bool] = ..., recapture_cuda_graph: _Optional[bool] = ...) -> None: ...

class SetLogLevelRequest(_message.Message):
    __slots__ = ("log_level", "log_requests", "log_requests_level", "log_requests_format")
    LOG_LEVEL_FIELD_NUMBER: _ClassVar[int]
    LOG_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    LOG_REQUESTS_LEVEL_FIELD_NUMBER: _ClassVar[int]
    LOG_REQUESTS_FORMAT_FIELD_NUMBER: _ClassVar[int]
    log_level: str
    log_requests: bool
    log_requests_level: int
    log_requests_format: str
    def __init__(self, log_level: _Optional[str] = ..., log_requests: _Optional[bool] = ..., log_requests_level: _Optional[int] = ..., log_requests_format: _Optional[str] = ...) -> None: ...

class RestartEngineRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LoadAdapterRequest(_message.Message):
    __slots__ = ("lora_name", "lora_path", "lora_id", "pinned")
    LORA_NAME_FIELD_NUMBER: _ClassVar[int]
    LORA_PATH_FIELD_NUMBER: _ClassVar[int]
    LORA_ID_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    lora_name: str
    lora_path: str
    lora_id: str
    pinned: bool
    def __init__(self, lora_name: _Optional[str] = ..., lora_path: _Optional[str] = ..., lora_id: _Optional[str] = ..., pinned: _Optional[bool] = ...) -> None: ...

class UnloadAdapterRequest(_message.Message):
    __slots__ = ("lora_name", "lora_id")
    LORA_NAME_FIELD_NUMBER: _ClassVar[int]
    LORA_ID_FIELD_NUMBER: _ClassVar[int]
    lora_name: str
    lora_id: str
    def __init__(self, lora_name: _Optional[str] = ..., lora_id: _Optional[str] = ...) -> None: ...

class StartProfileRequest(_message.Message):
    __slots__ = ("output_dir", "start_step", "num_steps", "activities", "with_stack", "record_shapes", "profile_by_stage", "merge_profiles", "profile_prefix", "profile_stages")
    OUTPUT_DIR_FIELD_NUMBER: _ClassVar[int]
    START_STEP_FIELD_NUMBER: _ClassVar[int]
    NUM_STEPS_FIELD_NUMBER: _ClassVar[int]
    ACTIVITIES_FIELD_NUMBER: _ClassVar[int]
    WITH_STACK_FIELD_NUMBER: _ClassVar[int]
    RECORD_SHAPES_FIELD_NUMBER: _ClassVar[int]
    PROFILE_BY_STAGE_FIELD_NUMBER: _ClassVar[int]
    MERGE_PROFILES_FIELD_NUMBER: _ClassVar[int]
    PROFILE_PREFIX_FIELD_NUMBER: _ClassVar[int]
    PROFILE_STAGES_FIELD_NUMBER: _ClassVar[int]
    output_dir: str
    start_step: int
    num_steps: int
    activities: _containers.RepeatedScalarFieldContainer[str]
    with_stack: bool
    record_shapes: bool
    profile_by_stage: bool
    merge_profiles: bool
    profile_prefix: str
    profile_stages: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, output_dir: _Optional[str] = ..., start_step: _Optional[int] = ..., num_steps: _Optional[int] = ..., activities: _Optional[_Iterable[str]] = ..., with_stack: _Optional[bool] = ..., record_shapes: _Optional[bool] = ..., profile_by_stage: _Optional[bool] = ..., merge_profiles: _Optional[bool] = ..., profile_prefix: _Optional[str] = ..., profile_stages: _Optional[_Iterable[str]] = ...) -> None: ...

class StopProfileRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
