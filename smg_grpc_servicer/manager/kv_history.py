"""Recent KV-cache event batches of all ranks, in arrival order, for subscribers to page through.

Each rank's batches are numbered without gaps, because the router reconnects at a gap. A cursor is
a number and nothing else, so no two ranks, and no two processes, may use the same one.
"""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass, field

import msgspec

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc.calls import KvBatch, KvSnapshotPart, Result
from smg_grpc_servicer.kv.live_blocks import CLEARED, Event, Index, LiveBlocks, snapshot_chunks

logger = logging.getLogger(__name__)

_KEPT_BYTES = 64 << 20
_BATCH_OVERHEAD_BYTES = 200
_BATCHES_PER_READ = 64
_NUMBERS_PER_RANK = 1 << 53
# The position of a subscriber that gets a snapshot first. Building one would delay its headers.
_SNAPSHOT = -1
# A read ends empty after this long, so that one whose subscriber left does not linger.
_LONGEST_READ = 5.0


@dataclass
class _Rank:
    last_number: int
    next_published: int
    # How many of SGLang's batches came before the unbroken run that we have seen.
    unknown_before: int
    blocks: LiveBlocks = field(default_factory=LiveBlocks)


class KvHistory:
    def __init__(self, first_number: int, kept_bytes: int = _KEPT_BYTES) -> None:
        self._room = kept_bytes
        self._first_number = first_number
        self._ranks: dict[int, _Rank] = {}
        # By position, from `_first_position` up to `_end`.
        self._batches: dict[int, KvBatch] = {}
        self._first_position = self._end = 0
        # For each number that a subscriber may resume from, the position after it.
        self._resume_at: dict[int, int] = {}
        self._appended = asyncio.Event()

    def append(self, dp_rank: int, published_number: int, payload: bytes) -> None:
        if dp_rank not in self._ranks:
            before_first = self._first_number + dp_rank * _NUMBERS_PER_RANK - 1
            self._ranks[dp_rank] = _Rank(before_first, published_number, published_number)
        rank = self._ranks[dp_rank]
        if published_number != rank.next_published:
            # Lost batches may have removed blocks: better to know of none than of wrong ones.
            self._keep(dp_rank, _pack([CLEARED]))
            rank.unknown_before = published_number
        rank.next_published = published_number + 1
        self._keep(dp_rank, payload)

    def subscribe(self, last_sequence: int) -> Result:
        """As `seek`, but with a snapshot where the history no longer reaches back to the start."""
        if last_sequence == 0 and self._first_position:
            return Result(kv_position=_SNAPSHOT)
        return self.seek(last_sequence)

    def seek(self, last_sequence: int) -> Result:
        if last_sequence == 0:
            return Result(kv_position=self._first_position)
        if last_sequence not in self._resume_at:
            # Only at this status does the router forget what it knew and start again.
            raise RequestError(
                "OUT_OF_RANGE",
                f"sequence {last_sequence} is not in this server's history; start from 0",
            )
        return Result(kv_position=self._resume_at[last_sequence])

    async def read(self, position: int) -> Result:
        if position == _SNAPSHOT:
            return await self._read_snapshot()
        if position == self._end:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._appended.wait(), _LONGEST_READ)
        if position < self._first_position:
            raise RequestError("DATA_LOSS", "the subscriber fell behind the history; start from 0")
        end = min(self._end, position + _BATCHES_PER_READ)
        batches = [self._batches[each] for each in range(position, end)]
        return Result(kv_batches=batches, kv_position=end)

    async def _read_snapshot(self) -> Result:
        position = self._end
        states = [
            (dp_rank, rank.last_number, rank.unknown_before, rank.blocks.copy())
            for dp_rank, rank in self._ranks.items()
        ]
        batches = []
        for state in states:
            # In a thread, since a cache can hold millions of blocks.
            chunks = await asyncio.to_thread(_snapshot, *state)
            for chunk in chunks[:-1]:
                # Whoever comes back with this number may hold only a part of the snapshot.
                self._resume_at.pop(chunk.sequence, None)
            batches += chunks
        return Result(kv_batches=batches, kv_position=position)

    def _keep(self, dp_rank: int, payload: bytes) -> None:
        rank = self._ranks[dp_rank]
        try:
            rank.blocks.apply(payload)
        except msgspec.DecodeError as error:
            logger.warning("snapshots will lack a KV event batch of rank %d: %s", dp_rank, error)
        rank.last_number += 1
        self._batches[self._end] = KvBatch(dp_rank, rank.last_number, payload)
        self._end = self._resume_at[rank.last_number] = self._end + 1
        self._room -= len(payload) + _BATCH_OVERHEAD_BYTES
        while self._room < 0 and len(self._batches) > 1:
            dropped = self._batches.pop(self._first_position)
            self._resume_at.pop(dropped.sequence, None)
            self._room += len(dropped.payload) + _BATCH_OVERHEAD_BYTES
            self._first_position += 1
        self._appended.set()
        self._appended = asyncio.Event()


def _snapshot(dp_rank: int, last_number: int, unknown_before: int, index: Index) -> list[KvBatch]:
    chunks = snapshot_chunks(index)
    count, blocks = len(chunks), sum(map(len, index.values()))
    return [
        KvBatch(
            dp_rank,
            last_number - count + 1 + position,
            _pack(events),
            KvSnapshotPart(position, count, blocks, unknown_before),
        )
        for position, events in enumerate(chunks)
    ]


def _pack(events: list[Event]) -> bytes:
    return msgspec.msgpack.encode([time.time(), events])
