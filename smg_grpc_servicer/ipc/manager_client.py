"""The caller's end of the request manager's socket, or of the supervisor's admin socket."""

import asyncio
import itertools
from collections.abc import Callable

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc.calls import Call, FromManager, Operation, Reply, Result
from smg_grpc_servicer.ipc.link import Link, connect
from smg_grpc_servicer.ipc.work import Row, Rows

MANAGER_GONE = "the request manager is gone"


class ManagerClient:
    def __init__(
        self,
        on_rows: Callable[[list[Row]], None] = lambda rows: None,
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_rows = on_rows
        self._on_close = on_close
        self._call_ids = itertools.count()
        self._calls: dict[int, asyncio.Future[Result]] = {}
        self._link = Link(FromManager, self._receive, self._closed)
        self.send = self._link.send
        self.connected = False

    async def connect(self, path: str) -> None:
        """Also after a `close`, to the next request manager."""
        self._link = await connect(path, Link(FromManager, self._receive, self._closed))
        self.send = self._link.send
        self.connected = True

    def close(self) -> None:
        self._link.close()
        # Not left to the link, which first waits for a frozen peer to read what is unsent.
        self._closed(self._link)

    async def call(self, operation: Operation) -> Result:
        if not self.connected:
            raise RequestError("UNAVAILABLE", "the engine is not running")
        call_id = next(self._call_ids)
        reply = self._calls[call_id] = asyncio.get_running_loop().create_future()
        self.send(Call(call_id, operation))
        try:
            result: Result = await reply
        finally:
            del self._calls[call_id]
        if result.code:
            raise RequestError(result.code, result.message)
        return result

    def _receive(self, link: Link, message: Rows | Reply) -> None:
        if isinstance(message, Rows):
            self._on_rows(message.rows)
        elif (reply := self._calls.get(message.id)) and not reply.done():
            reply.set_result(message.result)

    def _closed(self, link: Link) -> None:
        if link is not self._link or not self.connected:
            return
        self.connected = False
        for reply in self._calls.values():
            if not reply.done():
                reply.set_result(Result(code="UNAVAILABLE", message=MANAGER_GONE))
        self._on_close()


async def call_once(path: str, operation: Operation) -> Result:
    """On a connection of its own. Raises RequestError."""
    client = ManagerClient()
    try:
        await client.connect(path)
        return await client.call(operation)
    except OSError:
        raise RequestError("UNAVAILABLE", "the engine is not running") from None
    finally:
        client.close()
