"""SGLang's KV-cache events, as the router's messages."""

from typing import Any

import msgspec
from smg_grpc_proto.generated import common_pb2 as pb

from smg_grpc_servicer.ipc.calls import KvBatch

# SGLang's name for a medium, its tier, and the level that older routers read.
_TIERS = {
    "GPU": (pb.KV_CACHE_TIER_DEVICE, 0),
    "CPU_PINNED": (pb.KV_CACHE_TIER_HOST, 1),
    "DISK": (pb.KV_CACHE_TIER_DISK, 2),
    "EXTERNAL": (pb.KV_CACHE_TIER_EXTERNAL, 3),
}
_STORED_TEXT_FIELDS = ("medium", "ownership", "session_id", "lora_name", "cache_salt")


def event_batch(batch: KvBatch) -> pb.KvEventBatch:
    message = pb.KvEventBatch(sequence_number=batch.sequence, dp_rank=batch.dp_rank)
    if batch.snapshot is not None:
        message.MergeFromString(batch.payload)
        message.snapshot.CopyFrom(pb.KvSnapshotChunk(**msgspec.structs.asdict(batch.snapshot)))
        return message
    message.timestamp, events, *_ = msgspec.msgpack.decode(batch.payload)
    for position, event in enumerate(events):
        _add(message, event, ((batch.sequence << 24) + position) % 2**64)
    return message


def encoded_for_a_snapshot(event: dict[str, Any], timestamp: float) -> bytes:
    """A KvEventBatch. Several of them, joined, parse as one with all their events."""
    message = pb.KvEventBatch(timestamp=timestamp)
    _add(message, event, 0)
    encoded: bytes = message.SerializeToString()
    return encoded


def _add(message: pb.KvEventBatch, event: dict[str, Any], event_id: int) -> None:
    match event["type"]:
        case "BlockStored":
            message.events.add(event_id=event_id, stored=_stored(event))
        case "BlockRemoved":
            message.events.add(event_id=event_id, removed=_removed(event))
        case "AllBlocksCleared":
            message.events.add(event_id=event_id, cleared=pb.KvCacheCleared())


def _stored(event: dict[str, Any]) -> pb.KvBlocksStored:
    tier, level = _TIERS.get(event.get("medium", ""), (None, None))
    parent, size = event.get("parent_block_hash"), event["block_size"]
    stored = pb.KvBlocksStored(
        parent_block_hash=None if parent is None else _signed(parent),
        tier=tier,
        **{name: event.get(name) for name in _STORED_TEXT_FIELDS},
    )
    for position, block_hash in enumerate(event["block_hashes"]):
        tokens = event["token_ids"][position * size : (position + 1) * size]
        stored.blocks.add(
            block_hash=_signed(block_hash),
            # Speculative decoding keys the cache by pairs; image positions hold 64-bit hashes.
            token_ids=[
                (each[0] if isinstance(each, list) else each) & 0xFFFFFFFF for each in tokens
            ],
            block_size=size,
            lora_id=event.get("lora_id"),
            cache_level=level,
        )
    return stored


def _removed(event: dict[str, Any]) -> pb.KvBlocksRemoved:
    tier, level = _TIERS.get(event.get("medium", ""), (None, None))
    return pb.KvBlocksRemoved(
        block_hashes=map(_signed, event["block_hashes"]),
        tier=tier,
        cache_level=level,
        medium=event.get("medium"),
        ownership=event.get("ownership"),
    )


def _signed(block_hash: int) -> int:
    return block_hash - (1 << 64) if block_hash >= 1 << 63 else block_hash
