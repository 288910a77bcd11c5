"""Streams whose clients have stopped reading. They keep their place until it is needed."""

import asyncio
import time
from collections.abc import Awaitable

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.recovery.moving import blameless

_PATIENCE = 2.0


class UnreadStreams:
    def __init__(self) -> None:
        # The writes under way, oldest first, and when each began.
        self._writes: dict[asyncio.Timeout, float] = {}
        self._being_ended: dict[asyncio.Timeout, tuple[RequestError, asyncio.Event]] = {}

    async def write(self, writing: Awaitable[None]) -> None:
        """Raises RequestError if the stream is ended meanwhile."""
        ending = asyncio.timeout(None)
        self._writes[ending] = time.monotonic()
        try:
            async with ending:
                await writing
        except TimeoutError:
            raise self._being_ended[ending][0] from None
        finally:
            self._writes.pop(ending, None)
            if being_ended := self._being_ended.pop(ending, None):
                being_ended[1].set()

    async def end_oldest(self) -> bool:
        """To make room. False if no client has been that slow."""
        ending = self._oldest_beyond(_PATIENCE)
        if ending is None:
            return False
        message = (
            f"this stream went unread for over {_PATIENCE:g} s while the worker was at its "
            "--max-inflight-requests"
        )
        await self._end(ending, RequestError("RESOURCE_EXHAUSTED", message)).wait()
        return True

    def end_for_a_drain(self, patience: float) -> None:
        while ending := self._oldest_beyond(patience):
            message = f"the server is draining, and this stream went unread for over {patience:g} s"
            self._end(ending, blameless("drain", message))

    def _oldest_beyond(self, patience: float) -> asyncio.Timeout | None:
        ending = next(iter(self._writes), None)
        return ending if ending and time.monotonic() - self._writes[ending] >= patience else None

    def _end(self, ending: asyncio.Timeout, error: RequestError) -> asyncio.Event:
        del self._writes[ending]
        ended = asyncio.Event()
        self._being_ended[ending] = (error, ended)
        ending.reschedule(0)
        return ended
