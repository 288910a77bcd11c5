"""The requests that each scheduler has in hand, in a file that outlives it."""

import contextlib
import itertools
import os
from collections.abc import Collection
from pathlib import Path


class BatchRecord:
    def __init__(self, directory: str, dp_rank: int) -> None:
        path = os.path.join(directory, f"batch-{dp_rank}-{os.getpid()}")
        self._file = os.open(path, os.O_CREAT | os.O_WRONLY, 0o600)
        self._written: list[list[str]] = []

    def write(self, groups: list[list[str]]) -> None:
        """Most steps have the same requests as the last, and cost no system call."""
        if groups != self._written:
            self._written = groups
            # The line's end marks the record's, so that the file needs no truncating.
            line = " ".join(set(itertools.chain(*groups))) + "\n"
            # A full disk must not end the scheduler.
            with contextlib.suppress(OSError):
                os.pwrite(self._file, line.encode(), 0)


def read_batches(directory: str, dp_ranks: Collection[int] | None = None) -> list[str]:
    ids: set[str] = set()
    for rank in ("*",) if dp_ranks is None else dp_ranks:
        for path in Path(directory).glob(f"batch-{rank}-*"):
            with contextlib.suppress(OSError):
                ids.update(path.read_text().partition("\n")[0].split())
    return list(ids)
