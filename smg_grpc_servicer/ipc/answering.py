"""The answering end of a call."""

import logging
from collections.abc import Awaitable, Callable

from smg_grpc_servicer.errors import RequestError, one_line
from smg_grpc_servicer.ipc.calls import Call, Operation, Reply, Result
from smg_grpc_servicer.ipc.link import Link
from smg_grpc_servicer.tasks import Scope

logger = logging.getLogger(__name__)


class Answerer:
    def __init__(self, perform: Callable[[Operation], Awaitable[Result]]) -> None:
        self._perform = perform
        self._scope = Scope()

    def on_call(self, link: Link, call: Call) -> None:
        self._scope.start(self._answer(link, call))

    async def _answer(self, link: Link, call: Call) -> None:
        link.send(Reply(call.id, await as_result(call.operation, self._perform(call.operation))))


async def as_result(operation: object, work: Awaitable[Result]) -> Result:
    """A call that fails has failed alone, also when its caller has long left."""
    try:
        return await work
    except RequestError as error:
        return Result.of_error(error)
    except Exception as error:
        logger.exception("%s failed", type(operation).__name__)
        return Result(False, one_line(error), "INTERNAL")
