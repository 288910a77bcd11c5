"""Recent KV-cache event batches of all ranks, in arrival order, for subscribers to page through.

Each rank's batches are numbered without gaps, because the router reconnects at a gap. A cursor is
a number and nothing else, so no two ranks, and no two processes, may use the same one.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from dataclasses import dataclass, field

import msgspec

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc.calls import KvBatch, Result
from smg_grpc_servicer.kv.live_blocks import CLEARED, Event, LiveBlocks
from smg_grpc_servicer.kv.snapshot import RankState, build_snapshot
from smg_grpc_servicer.tasks import Scope

logger = logging.getLogger(__name__)

_KEPT_BYTES = 64 << 20
_BATCH_OVERHEAD_BYTES = 200
_BATCHES_PER_READ = 64
_BYTES_PER_READ = 128 << 10
_NUMBERS_PER_RANK = 1 << 53
# The position of a subscriber that gets a snapshot first. Building one would delay its headers.
_SNAPSHOT = -1
# The positions below it name a snapshot, and a chunk of that.
_CHUNKS_PER_SNAPSHOT = 1 << 20
# Seconds after its last read.
_SNAPSHOT_KEPT_FOR = 60.0
# A read ends empty after this long, so that one whose subscriber left does not linger.
_LONGEST_READ = 5.0


@dataclass
class _Rank:
    last_number: int
    next_published: int
    # How many of SGLang's batches came before the unbroken run that we have seen.
    unknown_before: int
    blocks: LiveBlocks = field(default_factory=LiveBlocks)


@dataclass
class _Snapshot:
    serial: int
    # Where the history goes on after it.
    position: int
    chunks: asyncio.Task[list[KvBatch]]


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
        self._snapshot: _Snapshot | None = None
        self._serials = itertools.count()
        self._expiry: asyncio.TimerHandle | None = None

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
        if position < 0:
            return await self._read_snapshot(position)
        if position == self._end:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._appended.wait(), _LONGEST_READ)
        if position < self._first_position:
            raise RequestError("DATA_LOSS", "the subscriber fell behind the history; start from 0")
        batches, room = [], _BYTES_PER_READ
        for each in range(position, min(self._end, position + _BATCHES_PER_READ)):
            if room > 0:
                batches.append(self._batches[each])
                room -= len(batches[-1].payload)
        return Result(kv_batches=batches, kv_position=position + len(batches))

    async def _read_snapshot(self, position: int) -> Result:
        serial, index = divmod(-position - 1, _CHUNKS_PER_SNAPSHOT)
        if position == _SNAPSHOT and not self._has_a_fresh_snapshot():
            self._snapshot = self._begin_snapshot()
        snapshot = self._snapshot
        if snapshot is None or (position != _SNAPSHOT and serial != snapshot.serial):
            raise RequestError("DATA_LOSS", "the subscriber fell behind a snapshot; start from 0")
        self._keep_the_snapshot_for_a_while()
        chunks = await asyncio.shield(snapshot.chunks)
        following = -1 - (snapshot.serial * _CHUNKS_PER_SNAPSHOT + index + 1)
        is_last = index + 1 == len(chunks)
        return Result(
            kv_batches=[chunks[index]], kv_position=snapshot.position if is_last else following
        )

    def _has_a_fresh_snapshot(self) -> bool:
        """Whoever reads it has to find what came after it still in the history."""
        middle = (self._first_position + self._end) // 2
        return self._snapshot is not None and self._snapshot.position >= middle

    def _begin_snapshot(self) -> _Snapshot:
        ranks = [
            RankState(dp_rank, rank.last_number, rank.unknown_before, rank.blocks.copy())
            for dp_rank, rank in self._ranks.items()
        ]

        async def build() -> list[KvBatch]:
            chunks = await build_snapshot(ranks)
            for chunk in chunks:
                # Whoever comes back with this number may hold only a part of the snapshot.
                if chunk.snapshot and chunk.snapshot.index + 1 < chunk.snapshot.count:
                    self._resume_at.pop(chunk.sequence, None)
            return chunks

        # Those who wait for it hear of its failure.
        building = Scope(lambda error: None).start(build())
        return _Snapshot(next(self._serials), self._end, building)

    def _keep_the_snapshot_for_a_while(self) -> None:
        if self._expiry is not None:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(
            _SNAPSHOT_KEPT_FOR, setattr, self, "_snapshot", None
        )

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


def _pack(events: list[Event]) -> bytes:
    return msgspec.msgpack.encode([time.time(), events])
