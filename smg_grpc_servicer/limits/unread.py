"""Streams whose clients have stopped reading. They keep their place until it is needed."""

import asyncio
import time
from collections.abc import Awaitable

from smg_grpc_servicer.errors import RequestError

_PATIENCE = 2.0


class UnreadStreams:
    def __init__(self) -> None:
        # The writes under way, oldest first, and when each began.
        self._writes: dict[asyncio.Timeout, float] = {}
        self._being_ended: dict[asyncio.Timeout, asyncio.Event] = {}

    async def write(self, writing: Awaitable[None]) -> None:
        """Raises RequestError if the stream is ended meanwhile."""
        ending = asyncio.timeout(None)
        self._writes[ending] = time.monotonic()
        try:
            async with ending:
                await writing
        except TimeoutError:
            raise RequestError(
                "RESOURCE_EXHAUSTED",
                f"this stream went unread for over {_PATIENCE:g} s while the worker was at its "
                "--max-inflight-requests",
            ) from None
        finally:
            self._writes.pop(ending, None)
            if ended := self._being_ended.pop(ending, None):
                ended.set()

    async def end_oldest(self) -> bool:
        """False if no client has been that slow."""
        ending = next(iter(self._writes), None)
        if ending is None or time.monotonic() - self._writes[ending] < _PATIENCE:
            return False
        del self._writes[ending]
        ended = self._being_ended[ending] = asyncio.Event()
        ending.reschedule(0)
        await ended.wait()
        return True
