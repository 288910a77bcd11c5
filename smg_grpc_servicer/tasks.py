"""Background tasks that end with their owner, and whose failures have one place to go."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def to_the_event_loop(error: BaseException) -> None:
    """As for a callback that fails. Each process sets what its loop makes of that."""
    context = {"message": "a background task has failed", "exception": error}
    asyncio.get_running_loop().call_exception_handler(context)


class Scope:
    def __init__(self, on_failure: Callable[[BaseException], None] = to_the_event_loop) -> None:
        self._on_failure = on_failure
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        if self._is_closed:
            task.cancel()
        return task

    def close(self) -> None:
        self._is_closed = True
        for task in self._tasks:
            task.cancel()

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._is_closed:
            self._on_failure(error)
