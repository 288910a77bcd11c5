"""Writes to a gRPC stream from a plain callback.

Awaiting a write wakes a task twice for each token: to start it, and when it is done. Here the
write's coroutine is stepped by hand, and its end is noticed only when the next one is due.
"""

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

Write = Callable[[bytes], Coroutine[Any, Any, None]]


class EagerWriter:
    __slots__ = ("_awaited", "_error", "_running", "_write")

    _running: Coroutine[Any, Any, None]

    def __init__(self, write: Write) -> None:
        self._write = write
        self._awaited: asyncio.Future[Any] | None = None
        self._error: Exception | None = None

    def is_idle(self) -> bool:
        """False while a write is under way, and for good once one has failed."""
        while self._awaited is not None and self._awaited.done():
            self._step()
        return self._awaited is None and self._error is None

    def start(self, message: bytes) -> None:
        """Only while idle, since gRPC takes one write at a time. `flush` raises any failure."""
        self._running = self._write(message)
        self._step()

    async def flush(self) -> None:
        while not self.is_idle():
            if self._awaited is None:
                assert self._error is not None
                raise self._error
            await _hand_to_task(self._awaited)

    def close(self) -> None:
        """Abandon the write under way, as cancelling a task that awaited it would."""
        if self._awaited is not None:
            if not self._awaited.cancel() and not self._awaited.cancelled():
                self._awaited.exception()  # Or asyncio logs it as never retrieved.
            self._running.close()
        self._awaited = self._error = None

    def _step(self) -> None:
        self._awaited = None
        try:
            awaited = self._running.send(None)
            if not isinstance(awaited, asyncio.Future):
                # Nothing would wake us for it, and the next write must not overtake this one.
                self._running.close()
                raise TypeError(f"a write has yielded {awaited!r}, and not a future")
            self._awaited = awaited
        except StopIteration:
            pass
        except Exception as error:  # noqa: BLE001 - it belongs to this stream's handler
            self._error = error


@types.coroutine
def _hand_to_task(future: asyncio.Future[Any]) -> Generator[Any, None, None]:
    """The write is already awaiting this future, and asyncio refuses a second `await` of it."""
    yield future
