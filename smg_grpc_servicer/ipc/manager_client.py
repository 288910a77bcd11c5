"""The caller's end of the request manager's socket, or of the supervisor's admin socket."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc.calls import Call, FromManager, Gate, Operation, Reply, Result
from smg_grpc_servicer.ipc.link import Link, connect
from smg_grpc_servicer.ipc.work import Row, Rows

MANAGER_GONE = "the request manager is gone"
_CONNECT_AGAIN_AFTER = 0.1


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
        # As it was when the newest rows were made.
        self.gate = Gate()

    @property
    def backlog(self) -> int:
        return self._link.backlog

    async def connect(self, path: str, patience: float) -> bool:
        """Also after a `close`, to the next request manager. False if nobody listens in time.

        A socket that a cleaner of old files has removed is back within a second.
        """
        deadline = time.monotonic() + patience
        while True:
            with contextlib.suppress(OSError):
                self._link = await connect(path, Link(FromManager, self._receive, self._closed))
                self.send, self.connected = self._link.send, True
            if self.connected or time.monotonic() >= deadline:
                return self.connected
            await asyncio.sleep(_CONNECT_AGAIN_AFTER)

    def close(self) -> None:
        self._link.close()
        # Not left to the link, which first waits for a frozen peer to read what is unsent.
        self._closed(self._link)

    async def call(self, operation: Operation) -> Result:
        """Raises RequestError where `ask` gives a result with a code."""
        result = await self.ask(operation)
        if result.code:
            raise RequestError(result.code, result.message)
        return result

    async def ask(self, operation: Operation) -> Result:
        if not self.connected:
            return Result(False, "the engine is not running", "UNAVAILABLE")
        call_id = next(self._call_ids)
        reply = self._calls[call_id] = asyncio.get_running_loop().create_future()
        self.send(Call(call_id, operation))
        try:
            result: Result = await reply
        finally:
            del self._calls[call_id]
        return result

    def _receive(self, link: Link, message: Rows | Reply | Gate) -> None:
        if isinstance(message, Rows):
            self._on_rows(message.rows)
        elif isinstance(message, Gate):
            self.gate = message
        elif (reply := self._calls.get(message.id)) and not reply.done():
            reply.set_result(message.result)

    def _closed(self, link: Link) -> None:
        if link is not self._link or not self.connected:
            return
        self.connected = False
        for reply in self._calls.values():
            if not reply.done():
                reply.set_result(Result(False, MANAGER_GONE, "UNAVAILABLE"))
        self._on_close()


async def call_once(path: str, operation: Operation) -> Result:
    """On a connection of its own. Raises RequestError."""
    client = ManagerClient()
    try:
        await client.connect(path, patience=0)
        return await client.call(operation)
    finally:
        client.close()
