"""The requests that a process has in hand, in memory that outlives it.

It has no name, so no cleaner of old files can remove it and no full disk can refuse it. The
supervisor opens it through /proc, and keeps it open.
"""

import os
import struct
import zlib
from collections.abc import Collection, Iterable

import msgspec

# By scheduler id: how many of a sample's tokens have been sent on, and those that have not.
Notes = dict[str, tuple[int, list[int]]]

# The notes' length and checksum. A process can be killed in the middle of a write.
_HEADER = struct.Struct("<II")
_encode = msgspec.msgpack.Encoder().encode


class InHand(msgspec.Struct, array_like=True, frozen=True):
    dp_rank: int | None
    sent: int
    unsent: list[int]

    @property
    def position(self) -> int:
        return self.sent + len(self.unsent)


class BatchRecord:
    def __init__(self) -> None:
        self._file = os.memfd_create("smg-batch")
        self._written: Notes = {}

    @property
    def path(self) -> str:
        return f"{os.path.realpath('/proc/self')}/fd/{self._file}"

    def write(self, notes: Notes) -> None:
        """An idle loop costs no system call."""
        if notes or self._written:
            self._written, body = notes, _encode(notes)
            os.pwrite(self._file, _HEADER.pack(len(body), zlib.crc32(body)) + body, 0)


class BatchRecords:
    """The supervisor's end, for one run."""

    def __init__(self) -> None:
        self._files: dict[int, int | None] = {}

    def open(self, path: str, dp_rank: int | None) -> None:
        """Raises OSError."""
        self._files[os.open(path, os.O_RDONLY)] = dp_rank

    def read(self, dp_ranks: Collection[int] | None = None) -> dict[str, InHand]:
        return {
            rid: InHand(dp_rank, *note)
            for file, dp_rank in self._files.items()
            if dp_ranks is None or dp_rank in dp_ranks
            for rid, note in _notes_in(file)
        }

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[0])


def _notes_in(file: int) -> Iterable[tuple[str, tuple[int, list[int]]]]:
    header = os.pread(file, _HEADER.size, 0)
    length, checksum = _HEADER.unpack(header) if len(header) == _HEADER.size else (0, 1)
    body = os.pread(file, length, _HEADER.size)
    return msgspec.msgpack.decode(body, type=Notes).items() if zlib.crc32(body) == checksum else ()
