import msgspec
import pytest
from smg_grpc_proto.generated import common_pb2 as pb

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc.calls import KvBatch
from smg_grpc_servicer.manager.kv_history import KvHistory
from smg_grpc_servicer.worker.kv_events import event_batch


def payload(*events):
    return msgspec.msgpack.encode([1.5, events, 0])


async def test_lost_batches_become_a_clear_and_leave_no_gap():
    history = KvHistory()
    for published in (0, 1, 5):
        history.append(0, published, payload())
    batches = [event_batch(batch) for batch in (await history.read(0)).kv_batches]
    assert [batch.sequence_number for batch in batches] == [1, 2, 3, 4]
    assert [[e.WhichOneof("data") for e in batch.events] for batch in batches] == [
        [],
        [],
        ["cleared"],
        [],
    ]


async def test_a_bounded_history_refuses_what_it_has_dropped():
    history = KvHistory(kept_bytes=20_000)
    for published in range(200):
        history.append(0, published, bytes(50))
    with pytest.raises(RequestError, match="fell behind"):
        await history.read(0)
    with pytest.raises(RequestError, match="not in this server's history"):
        history.seek(1)
    first = await history.read(history.seek(0).kv_position)
    second = await history.read(first.kv_position)
    assert [batch.sequence for batch in first.kv_batches + second.kv_batches] == list(
        range(121, 201)
    )


def test_blocks_get_their_tokens_tier_and_signed_hashes():
    stored = {"type": "BlockStored", "block_hashes": [2**64 - 1, 2], "parent_block_hash": 0}
    stored |= {"token_ids": [1, 2, 3, 4], "block_size": 2, "medium": "CPU_PINNED", "lora_id": None}
    first, second = event_batch(
        KvBatch(1, 7, payload(stored, {"type": "BlockRemoved", "block_hashes": [2]}))
    ).events
    blocks = [
        (block.block_hash, list(block.token_ids), block.cache_level)
        for block in first.stored.blocks
    ]
    assert blocks == [(-1, [1, 2], 1), (2, [3, 4], 1)]
    assert (first.stored.HasField("parent_block_hash"), first.stored.tier) == (
        True,
        pb.KV_CACHE_TIER_HOST,
    )
    assert list(second.removed.block_hashes) == [2]
