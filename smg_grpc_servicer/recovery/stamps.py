"""Notices weights that changed on disk between two engines. No request may get tokens of both."""

import contextlib
import hashlib
from pathlib import Path

_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")


def stamp_of(path: str) -> str:
    """From sizes and times, since reading the files would take as long as loading them."""
    digest = hashlib.sha256()
    # A name on the model hub has no files here, and so one stamp throughout.
    with contextlib.suppress(OSError, ValueError):
        for file in sorted(Path(path).iterdir()) if Path(path).is_dir() else [Path(path)]:
            if file.suffix in _WEIGHTS:
                stat = file.stat()
                digest.update(repr((file.name, stat.st_size, stat.st_mtime_ns)).encode())
    return digest.hexdigest()
