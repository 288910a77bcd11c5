"""Moves a request's pixels into /dev/shm, where that is possible."""

import asyncio
import hashlib
import itertools

from smg_grpc_servicer.ipc.work import Images
from smg_grpc_servicer.shm.images import remove_segments, write_segments


class ImageTransport:
    def __init__(self, segment_prefix: str, inline_reason: str | None) -> None:
        self._prefix = segment_prefix
        self._inline_reason = inline_reason
        self._numbers = itertools.count()

    async def prepare(self, images: Images, samples: int) -> str:
        """Fill in the digests and the segments, and return the path taken, for the metrics."""
        names = []
        if self._inline_reason is None:
            names = [
                f"{self._prefix}{next(self._numbers)}" for _ in range(samples * len(images.parts))
            ]
        # In a thread: hashing and writing 100 MB would hold up every stream.
        staging = asyncio.get_running_loop().run_in_executor(None, _stage, images, names)
        try:
            await asyncio.shield(staging)
        except asyncio.CancelledError:
            staging.add_done_callback(lambda _: remove_segments(names))
            raise
        return "shared_memory" if images.segments else self._inline_reason or "inline_shm_full"


def _stage(images: Images, names: list[str]) -> None:
    count, by_part = len(images.parts), images.pixels_by_part()
    for part, pixels, extras in zip(images.parts, by_part, images.extras_by_part(), strict=True):
        digest = hashlib.sha256(f"{images.pixels.dtype}{images.pixels.shape[1:]}".encode())
        digest.update(pixels)
        for name, tensor in sorted(extras.items()):
            digest.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
            digest.update(tensor.data)
        part.digest = int.from_bytes(digest.digest()[:8], "big")
    if not names:
        return
    if all(write_segments(names[index::count], by_part[index]) for index in range(count)):
        images.segments = names
        images.pixels.data = b""
    else:
        remove_segments(names)
