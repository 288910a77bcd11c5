"""Calls to the request manager that get exactly one reply."""

from typing import Any

import msgspec

from smg_grpc_servicer.errors import Code
from smg_grpc_servicer.ipc.work import Cancel, Embed, Generate, Rows


class Adapter(msgspec.Struct):
    lora_id: str
    lora_name: str
    lora_path: str
    pinned: bool


class Abort(msgspec.Struct, tag=True):
    caller_id: str


class FlushCache(msgspec.Struct, tag=True):
    timeout: float


class StartProfile(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    """The fields have the names of SGLang's ProfileReq and of its HTTP route."""

    output_dir: str | None = None
    start_step: int | None = None
    num_steps: int | None = None
    activities: list[str] | None = None
    with_stack: bool | None = None
    record_shapes: bool | None = None
    profile_by_stage: bool = False
    merge_profiles: bool = False
    profile_prefix: str | None = None
    profile_stages: list[str] | None = None


class StopProfile(msgspec.Struct, tag=True):
    pass


class LoadAdapter(msgspec.Struct, tag=True):
    adapter: Adapter


class UnloadAdapter(msgspec.Struct, tag=True):
    lora_name: str
    lora_id: str


class ListAdapters(msgspec.Struct, tag=True):
    pass


class SeekKvEvents(msgspec.Struct, tag=True):
    last_sequence: int


class ReadKvEvents(msgspec.Struct, tag=True):
    position: int


class KvSnapshotPart(msgspec.Struct, array_like=True):
    """The fields of the router's KvSnapshotChunk."""

    index: int
    count: int
    blocks: int
    unknown_before: int


class KvBatch(msgspec.Struct, array_like=True):
    dp_rank: int
    sequence: int
    # As SGLang published it.
    payload: bytes
    snapshot: KvSnapshotPart | None = None


# The operations that every scheduler takes part in.
Control = FlushCache | StartProfile | StopProfile | LoadAdapter | UnloadAdapter
Operation = Control | Abort | ListAdapters | SeekKvEvents | ReadKvEvents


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


class Reply(msgspec.Struct, tag=True):
    id: int
    result: Result


class Identify(msgspec.Struct, tag=True):
    """A worker's first message."""

    # So that its image segments can be removed when it dies.
    segment_prefix: str
    serial: int = 0


ToManager: Any = Generate | Embed | Cancel | Call | Identify
FromManager: Any = Rows | Reply
