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
        """Fill in the digest and the segments, and return the path taken, for the metrics."""
        names = []
        if self._inline_reason is None:
            names = [f"{self._prefix}{next(self._numbers)}" for _ in range(samples)]
        # In a thread: hashing and writing 100 MB would hold up every stream.
        staging = asyncio.get_running_loop().run_in_executor(None, _stage, images, names)
        try:
            await asyncio.shield(staging)
        except asyncio.CancelledError:
            staging.add_done_callback(lambda _: remove_segments(names))
            raise
        return "shared_memory" if images.segments else self._inline_reason or "inline_shm_full"


def _stage(images: Images, names: list[str]) -> None:
    digest = hashlib.sha256()
    for name, tensor in [("", images.pixels), *sorted(images.extras.items())]:
        digest.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
        digest.update(tensor.data)
    images.digest = int.from_bytes(digest.digest()[:8], "big")
    if names and write_segments(names, images.pixels.data):
        images.segments = names
        images.pixels.data = b""
