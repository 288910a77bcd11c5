"""Recent KV-cache event batches of all ranks, in arrival order, for subscribers to page through.

Each rank's batches are numbered from 1 without gaps, because the router reconnects at a gap.
A subscriber's cursor is the last number that it applied on rank 0; it drops duplicates itself.
"""

import asyncio
import contextlib
import itertools
import time
from collections import deque

import msgspec

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc.calls import KvBatch, Result

_KEPT_BYTES = 64 << 20
_BATCH_OVERHEAD_BYTES = 200
_BATCHES_PER_READ = 64
# A read ends empty after this long, so that one whose subscriber left does not linger.
_LONGEST_READ = 5.0


class KvHistory:
    def __init__(self, kept_bytes: int = _KEPT_BYTES) -> None:
        self._batches: deque[KvBatch] = deque()
        self._room = kept_bytes
        self._first_position = 0
        self._our_numbers: dict[int, int] = {}
        self._next_published: dict[int, int] = {}
        self._appended = asyncio.Event()

    def append(self, dp_rank: int, published_number: int, payload: bytes) -> None:
        if published_number != self._next_published.get(dp_rank, published_number):
            # Lost batches may have removed blocks: better to know of none than of wrong ones.
            self._keep(
                dp_rank, msgspec.msgpack.encode([time.time(), [{"type": "AllBlocksCleared"}]])
            )
        self._next_published[dp_rank] = published_number + 1
        self._keep(dp_rank, payload)

    def seek(self, last_sequence: int) -> Result:
        if last_sequence == 0:
            return Result(kv_position=self._first_position)
        for offset, batch in enumerate(self._batches):
            if batch.dp_rank == 0 and batch.sequence == last_sequence:
                return Result(kv_position=self._first_position + offset + 1)
        raise RequestError(
            "DATA_LOSS", f"sequence {last_sequence} is not in this server's history; start from 0"
        )

    async def read(self, position: int) -> Result:
        if position == self._first_position + len(self._batches):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._appended.wait(), _LONGEST_READ)
        offset = position - self._first_position
        if offset < 0:
            raise RequestError("DATA_LOSS", "the subscriber fell behind the history; start from 0")
        # From the near end: a subscriber that keeps up reads the newest few of a long history.
        unread = list(itertools.islice(reversed(self._batches), len(self._batches) - offset))
        batches = unread[: -_BATCHES_PER_READ - 1 : -1]
        return Result(kv_batches=batches, kv_position=position + len(batches))

    def _keep(self, dp_rank: int, payload: bytes) -> None:
        number = self._our_numbers[dp_rank] = self._our_numbers.get(dp_rank, 0) + 1
        self._batches.append(KvBatch(dp_rank, number, payload))
        self._room -= len(payload) + _BATCH_OVERHEAD_BYTES
        while self._room < 0 and len(self._batches) > 1:
            self._room += len(self._batches.popleft().payload) + _BATCH_OVERHEAD_BYTES
            self._first_position += 1
        self._appended.set()
        self._appended = asyncio.Event()
