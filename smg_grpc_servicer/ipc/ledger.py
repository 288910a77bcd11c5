"""A worker's open calls, and its counts of those that have ended, in memory that outlives it.

The supervisor opens it through /proc, and reads it once the worker has gone. Writing to it takes
no system call.
"""

import mmap
import os
import struct
from typing import NamedTuple

from smg_grpc_servicer.outcomes import OUTCOMES, Outcome

# The counts of OUTCOMES. Then, for each call: its method, its `traceparent` and its id.
_HEADER = struct.Struct(f"{len(OUTCOMES)}Q")
_ENTRY = struct.Struct("8s56s192s")
_POSITIONS = {outcome: position for position, outcome in enumerate(OUTCOMES)}
_FIRST_ENTRIES = 64


class OpenCall(NamedTuple):
    method: str
    traceparent: str
    request_id: str


class Ledger:
    def __init__(self) -> None:
        self._file = os.memfd_create("smg-ledger")
        os.ftruncate(self._file, _HEADER.size + _FIRST_ENTRIES * _ENTRY.size)
        self._memory = mmap.mmap(self._file, 0)
        self._free = list(range(_HEADER.size, len(self._memory), _ENTRY.size))
        self.counts = [0] * len(OUTCOMES)

    @property
    def path(self) -> str:
        return f"{os.path.realpath('/proc/self')}/fd/{self._file}"

    def open(self, method: str, traceparent: str, request_id: str) -> int:
        """Returns the entry to close. A long id is cut."""
        if not self._free:
            size = len(self._memory)
            self._memory.resize(2 * size - _HEADER.size)
            self._free += range(size, len(self._memory), _ENTRY.size)
        entry = self._free.pop()
        fields = (method.encode(), traceparent.encode(), request_id.encode())
        _ENTRY.pack_into(self._memory, entry, *fields)
        return entry

    def close(self, entry: int) -> None:
        self._memory[entry] = 0
        self._free.append(entry)

    def count(self, outcome: Outcome) -> None:
        position = _POSITIONS[outcome]
        self.counts[position] += 1
        struct.pack_into("Q", self._memory, 8 * position, self.counts[position])


def read_ledger(file: int) -> tuple[list[int], list[OpenCall]]:
    content = os.pread(file, os.fstat(file).st_size, 0)
    calls = [
        OpenCall(*(field.rstrip(b"\0").decode(errors="ignore") for field in fields))
        for fields in _ENTRY.iter_unpack(content[_HEADER.size :])
        if fields[0][0]
    ]
    return list(_HEADER.unpack_from(content)), calls
