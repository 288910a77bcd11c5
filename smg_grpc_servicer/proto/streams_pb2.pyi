import sglang_scheduler_pb2 as _sglang_scheduler_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ResumeRequest(_message.Message):
    __slots__ = ("request", "responses", "weights_id")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    RESPONSES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    request: _sglang_scheduler_pb2.GenerateRequest
    responses: _containers.RepeatedCompositeFieldContainer[_sglang_scheduler_pb2.GenerateResponse]
    weights_id: str
    def __init__(self, request: _Optional[_Union[_sglang_scheduler_pb2.GenerateRequest, _Mapping]] = ..., responses: _Optional[_Iterable[_Union[_sglang_scheduler_pb2.GenerateResponse, _Mapping]]] = ..., weights_id: _Optional[str] = ...) -> None: ...

class ResponseWeights(_message.Message):
    __slots__ = ("weights_id",)
    WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    weights_id: str
    def __init__(self, weights_id: _Optional[str] = ...) -> None: ...

class WatchReplicaRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReplicaState(_message.Message):
    __slots__ = ("has_started", "is_ready", "weights_ids", "requests_in_flight", "free_tickets", "convicted", "is_stuck")
    class WeightsIdsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    HAS_STARTED_FIELD_NUMBER: _ClassVar[int]
    IS_READY_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_IDS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    FREE_TICKETS_FIELD_NUMBER: _ClassVar[int]
    CONVICTED_FIELD_NUMBER: _ClassVar[int]
    IS_STUCK_FIELD_NUMBER: _ClassVar[int]
    has_started: bool
    is_ready: bool
    weights_ids: _containers.ScalarMap[str, str]
    requests_in_flight: int
    free_tickets: _containers.RepeatedScalarFieldContainer[str]
    convicted: _containers.RepeatedScalarFieldContainer[bytes]
    is_stuck: bool
    def __init__(self, has_started: _Optional[bool] = ..., is_ready: _Optional[bool] = ..., weights_ids: _Optional[_Mapping[str, str]] = ..., requests_in_flight: _Optional[int] = ..., free_tickets: _Optional[_Iterable[str]] = ..., convicted: _Optional[_Iterable[bytes]] = ..., is_stuck: _Optional[bool] = ...) -> None: ...
