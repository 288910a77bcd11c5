"""Control calls: sent to every rank, answered by every rank, each with a budget of its own."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from smg_grpc_servicer.ipc.answering import as_result
from smg_grpc_servicer.ipc.calls import Control, Result
from smg_grpc_servicer.ipc.work import CALL_PREFIX
from smg_grpc_servicer.manager.engine import Engine
from smg_grpc_servicer.manager.ranks import Ranks
from smg_grpc_servicer.tasks import Scope

Work = Callable[[], Awaitable[Result]]


@dataclass
class _Gathering:
    expected: int
    replies: list[Result] = field(default_factory=list)
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class ControlCalls:
    def __init__(self, engine: Engine, ranks: Ranks) -> None:
        self._engine = engine
        self._ranks = ranks
        # The supervisor gives it as soon as it has timed the load.
        self.longest_budget = math.inf
        self._call_numbers = itertools.count()
        self._gatherings: dict[str | None, _Gathering] = {}
        self._one_at_a_time = asyncio.Lock()
        self._scope = Scope()
        self._newest_call_id = ""

    def budget(self, operation: Control) -> float:
        return min(operation.budget, self.longest_budget)

    async def run(self, operation: Control, work: Work) -> Result:
        """As `when_free`, for a caller whose patience ends."""
        try:
            async with asyncio.timeout(self._longest_wait(operation)):
                return await self.when_free(operation, work)
        except TimeoutError:
            raise operation.overdue(self._longest_wait(operation)) from None

    async def when_free(self, operation: Control, work: Work) -> Result:
        """Does the work once no other call is under way. Once begun, it outlasts its caller."""
        await self._one_at_a_time.acquire()
        task = self._scope.start(as_result(operation, work()))
        self._scope.start(self._release_after(task, self._longest_wait(operation)))
        return await asyncio.shield(task)

    async def broadcast(self, operation: Control) -> Result:
        return self.combine(await self.gather(operation))

    async def gather(self, operation: Control) -> list[Result]:
        """Every rank's reply. Call it from the `work` of `run` or `when_free`."""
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

    async def _release_after(self, task: asyncio.Task[Result], seconds: float) -> None:
        """A reply may never come. The work goes on waiting, since a late one still has effects."""
        await asyncio.wait([task], timeout=seconds)
        self._one_at_a_time.release()
