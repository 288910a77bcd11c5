"""The answering end of a call."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from smg_grpc_servicer.errors import RequestError, one_line
from smg_grpc_servicer.ipc.calls import Call, Operation, Reply, Result
from smg_grpc_servicer.ipc.link import Link

logger = logging.getLogger(__name__)


class Answerer:
    def __init__(self, perform: Callable[[Operation], Awaitable[Result]]) -> None:
        self._perform = perform
        self._tasks: set[asyncio.Task[None]] = set()

    def on_call(self, link: Link, call: Call) -> None:
        task = asyncio.create_task(self._answer(link, call))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, link: Link, call: Call) -> None:
        try:
            result = await self._perform(call.operation)
        except RequestError as error:
            result = Result(code=error.code, message=error.message)
        except Exception as error:
            # Or the caller would wait for ever.
            logger.exception("%s failed", type(call.operation).__name__)
            result = Result(code="INTERNAL", message=one_line(error))
        link.send(Reply(call.id, result))
