"""Control calls: sent to every rank, answered by every rank, each with a budget of its own."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc.calls import Control, Result
from smg_grpc_servicer.ipc.work import CALL_PREFIX
from smg_grpc_servicer.manager.engine import Engine
from smg_grpc_servicer.manager.ranks import Ranks

T = TypeVar("T")


@dataclass
class _Gathering:
    expected: int
    replies: list[Result] = field(default_factory=list)
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class ControlCalls:
    def __init__(self, engine: Engine, ranks: Ranks, longest_budget: float) -> None:
        self._engine = engine
        self._ranks = ranks
        self._longest_budget = longest_budget
        self._call_numbers = itertools.count()
        self._gatherings: dict[str | None, _Gathering] = {}
        self._turn = asyncio.Lock()
        self._running: set[asyncio.Task[Any]] = set()
        self._newest_call_id = ""

    def budget(self, operation: Control) -> float:
        return min(operation.budget, self._longest_budget)

    async def run(self, operation: Control, steps: Callable[[], Awaitable[Result]]) -> Result:
        """Run `steps` in their turn, unless the caller's patience ends before that comes."""
        async with self._patience(operation):
            await self._turn.acquire()
            return await asyncio.shield(self._start_turn(operation, steps))

    async def when_free(self, operation: Control, steps: Callable[[], Awaitable[Result]]) -> Result:
        """As `run`, however long the turn and the replies take to come."""
        await self._turn.acquire()
        return await self._start_turn(operation, steps)

    async def outlast(self, operation: Control, work: Awaitable[Result]) -> Result:
        """For work that begins before its turn, and so must go on without its caller."""
        async with self._patience(operation):
            return await asyncio.shield(self._keep_running(work))

    async def broadcast(self, operation: Control) -> Result:
        return self.combine(await self.gather(operation))

    async def gather(self, operation: Control) -> list[Result]:
        """Every rank's reply. Call it from the `steps` of `run`."""
        call_id = f"{CALL_PREFIX}{next(self._call_numbers)}"
        stages = self._engine.facts.pipeline_stages if operation.every_stage_replies else 1
        gathering = self._gatherings[call_id] = _Gathering(len(self._ranks.trackers) * stages)
        self._newest_call_id = call_id
        now = time.monotonic()
        # So that the next sample is one from after the call.
        self._ranks.read_loads(now)
        for tracker in self._ranks.trackers:
            tracker.call_sent(type(operation).__name__, self.budget(operation), now)
        try:
            self._engine.control(call_id, operation)
            await gathering.complete.wait()
        finally:
            del self._gatherings[call_id]
            # Replies name no rank, so all ranks leave maintenance together.
            for tracker in self._ranks.trackers if call_id == self._newest_call_id else ():
                tracker.call_answered(time.monotonic())
        return gathering.replies

    @staticmethod
    def combine(replies: list[Result]) -> Result:
        failed = [reply for reply in replies if not reply.success]
        messages = dict.fromkeys(reply.message for reply in failed or replies)
        message = "; ".join(filter(None, messages))
        if 0 < len(failed) < len(replies):
            message = f"failed on {len(failed)} of {len(replies)} ranks: {message}"
        return Result(success=not failed, message=message)

    def on_reply(self, call_id: str | None, reply: Result) -> None:
        if gathering := self._gatherings.get(call_id):
            gathering.replies.append(reply)
            if len(gathering.replies) == gathering.expected:
                gathering.complete.set()

    def _longest_wait(self, operation: Control) -> float:
        return operation.longest_wait(self.budget(operation))

    @contextlib.asynccontextmanager
    async def _patience(self, operation: Control) -> AsyncIterator[None]:
        patience = self._longest_wait(operation)
        try:
            async with asyncio.timeout(patience):
                yield
        except TimeoutError:
            raise RequestError(
                "DEADLINE_EXCEEDED",
                f"{type(operation).__name__} did not finish on every rank within {patience:g} s",
            ) from None

    def _start_turn(
        self, operation: Control, steps: Callable[[], Awaitable[Result]]
    ) -> asyncio.Task[Result]:
        """The turn ends with the budget, since a reply may never come. The steps go on waiting
        for it, since a late one still changes what the schedulers hold."""
        task = self._keep_running(steps())
        turn = self._keep_running(asyncio.wait([task], timeout=self._longest_wait(operation)))
        turn.add_done_callback(lambda _: self._turn.release())
        return task

    def _keep_running(self, work: Awaitable[T]) -> asyncio.Task[T]:
        task = asyncio.ensure_future(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task
