"""All live blocks, as the router's messages. One snapshot is built for all who want it.

It is built on the event loop, in short turns: a thread would hold the interpreter for longer.
"""

import asyncio
import time
from typing import NamedTuple

from smg_grpc_servicer.ipc.calls import KvBatch, KvSnapshotPart
from smg_grpc_servicer.kv.live_blocks import Index, snapshot_events

# An eighth of what the router takes.
_CHUNK_BYTES = 512 << 10
_LONGEST_TURN = 0.001


class RankState(NamedTuple):
    dp_rank: int
    last_number: int
    unknown_before: int
    blocks: Index


async def build_snapshot(ranks: list[RankState]) -> list[KvBatch]:
    # Only now, since most servers never need the router's messages in this process.
    from smg_grpc_servicer.kv.translation import encoded_for_a_snapshot

    batches, timestamp, turn_began = [], time.time(), time.monotonic()
    for rank in ranks:
        chunks = [bytearray()]
        for event in snapshot_events(rank.blocks):
            if event is not None:
                if len(chunks[-1]) >= _CHUNK_BYTES:
                    chunks.append(bytearray())
                chunks[-1] += encoded_for_a_snapshot(event, timestamp)
            if time.monotonic() - turn_began > _LONGEST_TURN:
                await asyncio.sleep(0)
                turn_began = time.monotonic()
        count, blocks = len(chunks), sum(map(len, rank.blocks.values()))
        for position, chunk in enumerate(chunks):
            part = KvSnapshotPart(position, count, blocks, rank.unknown_before)
            number = rank.last_number - count + 1 + position
            batches.append(KvBatch(rank.dp_rank, number, bytes(chunk), part))
    return batches
