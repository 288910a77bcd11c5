import asyncio
import time

import msgspec
import pytest
from smg_grpc_proto.generated import common_pb2 as pb

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc.calls import KvBatch
from smg_grpc_servicer.kv.translation import event_batch
from smg_grpc_servicer.manager.kv_history import KvHistory


def payload(*events):
    return msgspec.msgpack.encode([1.5, events, 0])


async def test_lost_batches_become_a_clear_and_leave_no_gap():
    history = KvHistory(1)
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
    history = KvHistory(1, kept_bytes=20_000)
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


def stored(hashes, parent=None, medium="GPU"):
    event = {"type": "BlockStored", "block_hashes": hashes, "parent_block_hash": parent}
    return event | {"token_ids": [each * 10 for each in hashes], "block_size": 1, "medium": medium}


def removed(hashes, medium="GPU"):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium}


async def snapshot_after(*events):
    history = KvHistory(kept_bytes=1000, first_number=1000)
    for published, batch in enumerate([*map(payload, events), *[payload()] * 10]):
        history.append(0, published, batch)
    page, chunks = history.subscribe(0), []
    while page.kv_position < 0:
        page = await history.read(page.kv_position)
        chunks += map(event_batch, page.kv_batches)
    return history, page, chunks


async def test_a_wrapped_history_gives_the_live_blocks_with_parents_first():
    history, page, (chunk,) = await snapshot_after(
        stored([9]),
        {"type": "AllBlocksCleared"},
        stored([1, 2, 3, 4]),
        stored([5], parent=2),
        stored([1], medium="CPU_PINNED"),
        removed([1, 4]),
    )
    cleared, *events = chunk.events
    assert cleared.HasField("cleared")
    assert [
        (e.stored.medium, e.stored.parent_block_hash, [b.token_ids[0] for b in e.stored.blocks])
        for e in events
    ] == [("CPU_PINNED", 0, [10]), ("GPU", 1, [20, 30]), ("GPU", 2, [50])]
    assert (chunk.snapshot.count, chunk.snapshot.blocks) == (1, 4)
    assert {event.event_id for event in chunk.events} == {0}
    history.append(0, 16, payload())
    (following,) = (await history.read(page.kv_position)).kv_batches
    assert following.sequence == chunk.sequence_number + 1


async def test_a_large_snapshot_comes_in_chunks_that_the_router_takes_and_is_not_resumed():
    history, _, chunks = await snapshot_after(stored(list(range(1, 80_001))))
    assert [(each.snapshot.index, each.snapshot.count) for each in chunks] == [
        (0, 3),
        (1, 3),
        (2, 3),
    ]
    assert [each.sequence_number for each in chunks] == [1008, 1009, 1010]
    assert max(each.ByteSize() for each in chunks) < 1 << 20
    blocks = [b.block_hash for each in chunks for e in each.events for b in e.stored.blocks]
    assert blocks == list(range(1, 80_001))
    assert history.seek(1010).kv_position == 11
    with pytest.raises(RequestError, match="not in this server's history"):
        history.seek(1009)


async def test_a_page_of_history_costs_the_same_wherever_it_lies():
    history, empty = KvHistory(1), payload()
    for published in range(100_000):
        history.append(0, published, empty)
    began = time.process_time()
    for cursor in range(1, 100_000, 64):
        assert (await history.read(history.seek(cursor).kv_position)).kv_batches[
            0
        ].sequence == cursor + 1
    # Copying the unread part for each page takes several seconds.
    assert time.process_time() - began < 0.5


async def test_subscribers_share_one_snapshot_until_the_history_has_moved_on():
    history, _, _ = await snapshot_after(stored(list(range(1, 80_001))))
    start = history.subscribe(0).kv_position
    first, second = await asyncio.gather(history.read(start), history.read(start))
    assert first.kv_batches[0] is second.kv_batches[0]
    for published in range(11, 20):
        history.append(0, published, payload())
    assert (await history.read(start)).kv_batches[0].sequence == first.kv_batches[0].sequence + 9
    with pytest.raises(RequestError, match="fell behind a snapshot"):
        await history.read(first.kv_position)
