"""Segments that carry an image's pixels to the schedulers."""

import os
from collections.abc import Iterable
from pathlib import Path

from smg_grpc_servicer.shm.names import SHM_DIR

# Schedulers map other files in /dev/shm, and die of SIGBUS when a page of those finds no room.
_KEPT_FREE_BYTES = 16 << 20


def write_segments(names: list[str], data: bytes | memoryview, directory: Path = SHM_DIR) -> bool:
    """Store `data` under every name, or under none and return False if there is no room.

    SGLang unlinks a segment once its ranks have it, so each sample needs a name of its own.
    The names are hard links to one copy.
    """
    if usage(directory)[1] < len(data) + _KEPT_FREE_BYTES:
        return False
    first = directory / names[0]
    try:
        # A write fails with ENOSPC where a store to a mapping would raise SIGBUS.
        with open(os.open(first, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb") as segment:
            segment.write(data)
        for name in names[1:]:
            os.link(first, directory / name)
    except OSError:
        remove_segments(names, directory)
        return False
    return True


def remove_segments(names: Iterable[str], directory: Path = SHM_DIR) -> None:
    for name in names:
        (directory / name).unlink(missing_ok=True)


def usage(directory: Path = SHM_DIR) -> tuple[int, int]:
    """Size and free space, in bytes."""
    stats = os.statvfs(directory)
    return stats.f_blocks * stats.f_frsize, stats.f_bavail * stats.f_frsize
