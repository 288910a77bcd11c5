"""Typed messages over a Unix stream socket: a 4-byte length, then MessagePack.

A stream socket tells each end at once when the other dies, which is how a dead worker's
requests are aborted and how a worker learns that its server is gone.
"""

import asyncio
import contextlib
import functools
import os
import socket
import struct
import time
from collections.abc import Callable
from typing import Any, BinaryIO, cast

import msgspec

from smg_grpc_servicer.tasks import Scope

MOST_BACKLOG_BYTES = 1 << 30
_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode
# uvloop closes a listener that nothing refers to, at the next garbage collection.
_listeners = Scope()
_LOOK_FOR_THE_PATH_EVERY = 1.0
_BACK_WITHIN = 10 * _LOOK_FOR_THE_PATH_EVERY


def frame(message: msgspec.Struct) -> bytes:
    payload = _encode(message)
    return _LENGTH.pack(len(payload)) + payload


def read_frame(stream: BinaryIO, incoming: Any) -> Any:
    """Blocks, for code that has no event loop. Raises EOFError."""
    prefix = stream.read(_LENGTH.size)
    if len(prefix) < _LENGTH.size:
        raise EOFError
    return msgspec.msgpack.decode(stream.read(*_LENGTH.unpack(prefix)), type=incoming)


class Link(asyncio.Protocol):
    def __init__(
        self,
        incoming: Any,
        on_message: "Callable[[Link, Any], None]",
        on_close: "Callable[[Link], None]",
    ) -> None:
        self._decode = msgspec.msgpack.Decoder(incoming).decode
        self._on_message = on_message
        self._on_close = on_close
        self._received = bytearray()
        self._transport: asyncio.Transport | None = None

    @property
    def backlog(self) -> int:
        """The bytes that the peer has yet to take."""
        return 0 if self._transport is None else self._transport.get_write_buffer_size()

    def send(self, message: msgspec.Struct) -> None:
        """Never blocks. A message for a closed link is dropped."""
        transport = self._transport
        if transport is None or transport.is_closing():
            return
        if transport.get_write_buffer_size() > MOST_BACKLOG_BYTES:
            # A gap in the messages would be worse: both ends know how to recover from a close.
            transport.abort()
        else:
            transport.write(frame(message))

    def send_unless_backed_up(self, message: msgspec.Struct) -> None:
        """For messages that the next one replaces, so that a frozen peer costs no memory."""
        if not self.backlog:
            self.send(message)

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._on_close(self)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        start = 0
        while len(received) - start >= _LENGTH.size:
            body = start + _LENGTH.size
            end = body + _LENGTH.unpack_from(received, start)[0]
            if end > len(received):
                break
            self._on_message(self, self._decode(received[body:end]))
            start = end
        del received[:start]


def connect_blocking(path: str) -> socket.socket:
    """Waits for a socket that a cleaner of old files has removed, and that is about to be back."""
    deadline = time.monotonic() + _BACK_WITHIN
    while True:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(path)
        except OSError as error:
            connection.close()
            if not isinstance(error, FileNotFoundError) or time.monotonic() > deadline:
                raise
            time.sleep(_LOOK_FOR_THE_PATH_EVERY / 10)
        else:
            return connection


async def connect(path: str, link: Link) -> Link:
    await asyncio.get_running_loop().create_unix_connection(lambda: link, path)
    return link


async def listen(path: str, make_link: Callable[[], Link]) -> None:
    """Accept connections for as long as the process lives."""
    open_path = functools.partial(asyncio.get_running_loop().create_unix_server, make_link, path)

    async def keep_open(server: asyncio.AbstractServer) -> None:
        """A cleaner of old files may remove the path."""
        while True:
            await asyncio.sleep(_LOOK_FOR_THE_PATH_EVERY)
            if not os.path.exists(path):  # noqa: ASYNC240 - one stat of a local file
                server.close()
                with contextlib.suppress(OSError):
                    _check_own_directory(os.path.dirname(path))
                    server = await open_path()

    _listeners.start(keep_open(await open_path()))


def _check_own_directory(path: str) -> None:
    # Once it is gone, any user can make one of that name.
    if os.lstat(path).st_uid != os.geteuid():
        raise PermissionError(path)
