"""Removes a server's files: its own as it exits, and those of dead servers as it starts."""

import contextlib
import fcntl
import os
import re
import shutil
from pathlib import Path

from smg_grpc_servicer.shm.args_segment import open_own_file, read_header, try_lock
from smg_grpc_servicer.shm.names import ARGS_SEGMENT, SHM_DIR, warmup_lock_name

_INSTANCE_ID = re.compile(r"[0-9a-f]{16}")


def sweep(temp_dir: Path, directory: Path = SHM_DIR) -> int:
    """Remove what dead servers left, and return how many files of /dev/shm that was."""
    removed = 0
    for path in directory.iterdir():
        if ARGS_SEGMENT.fullmatch(path.name):
            # Another user's file, or one that a parallel sweep has just removed.
            with contextlib.suppress(OSError):
                removed += _remove_if_dead(path, temp_dir)
    return removed


def _remove_if_dead(path: Path, temp_dir: Path) -> int:
    with open_own_file(path) as segment:
        header = read_header(segment)
        if header is None or not _INSTANCE_ID.fullmatch(header.instance_id):
            return 0
        if not try_lock(segment, fcntl.LOCK_EX):
            return 0
        # Before we had the lock, a parallel sweep may have freed the name for a new server.
        if not os.path.samestat(os.fstat(segment.fileno()), path.stat()):
            return 0
        return remove_instance(path, header.instance_id, temp_dir)


def remove_instance(args_segment: Path, instance_id: str, temp_dir: Path) -> int:
    """The caller holds the segment's lock."""
    files = instance_files(instance_id, args_segment.parent)
    for path in files:
        path.unlink(missing_ok=True)
    shutil.rmtree(temp_dir / f"smg-servicer-{instance_id}", ignore_errors=True)
    if named := ARGS_SEGMENT.fullmatch(args_segment.name):
        (temp_dir / warmup_lock_name(named["owner"])).unlink(missing_ok=True)
    # Last, so that a sweep that is cut short can be repeated.
    args_segment.unlink(missing_ok=True)
    return len(files) + 1


def instance_files(instance_id: str, directory: Path = SHM_DIR) -> list[Path]:
    return [path for path in directory.iterdir() if instance_id in path.name]
