"""Stands before a side port, so that idle connections cannot use up the supervisor's descriptors.

gRPC and uvicorn can only refuse the newest connection, which is the probe. The
limiter takes every connection, and closes the one that has been quiet longest.
"""

import asyncio
import contextlib
import errno
import resource
import socket

from smg_grpc_servicer.tasks import Scope

# Connections that have sent nothing yet. They have a queue of their own, so that they cannot push
# out a client that is watching.
_MOST_SILENT = 64
_BACKLOG = 4096
_RETRY_ACCEPT_AFTER = 0.05
# Seconds for which a client may go on sending after its answer.
_LINGER = 10.0

# In the order of their last activity.
_Connections = dict[asyncio.Task[None], None]


class ConnectionLimiter:
    def __init__(self, host: str, port: int, inner_address: str, most: int) -> None:
        """Relays to the Unix socket at `inner_address`. Raises OSError if it cannot listen."""
        self._inner_address = inner_address
        self._loop = asyncio.get_running_loop()
        # A relayed connection takes three descriptors, and there are two side ports.
        self._most = max(1, min(most, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 12))
        self._silent: _Connections = {}
        self._talking: _Connections = {}
        listeners = _listen(host, port)
        self.port: int = listeners[0].getsockname()[1]
        self._scope = Scope()
        for listener in listeners:
            self._scope.start(self._accept(listener))

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                try:
                    client, _ = await self._loop.sock_accept(listener)
                except OSError:
                    await asyncio.sleep(_RETRY_ACCEPT_AFTER)
                    continue
                _admit(self._scope.start(self._serve(client)), self._silent, _MOST_SILENT)
                # Lets the new task start, and the one that it pushed out close its socket.
                await asyncio.sleep(0)

    async def _serve(self, client: socket.socket) -> None:
        connection = asyncio.current_task()
        assert connection is not None
        try:
            with client, contextlib.suppress(OSError):
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                if greeting := await self._loop.sock_recv(client, 1 << 16):
                    self._silent.pop(connection, None)
                    _admit(connection, self._talking, self._most)
                    await self._relay(connection, client, greeting)
                    await self._linger(client)
        finally:
            self._silent.pop(connection, None)
            self._talking.pop(connection, None)

    async def _relay(
        self, connection: asyncio.Task[None], client: socket.socket, first: bytes
    ) -> None:
        with socket.socket(socket.AF_UNIX) as inner:
            inner.setblocking(False)
            # A flood can fill the inner server's backlog. That is no reason to drop this one.
            while (code := inner.connect_ex(self._inner_address)) == errno.EAGAIN:  # noqa: ASYNC110
                await asyncio.sleep(_RETRY_ACCEPT_AFTER)
            if code:
                return
            await self._loop.sock_sendall(inner, first)
            asking = asyncio.create_task(self._pump(connection, client, inner))
            try:
                await self._pump(connection, inner, client)
            finally:
                asking.cancel()
                await asyncio.wait([asking])

    async def _linger(self, client: socket.socket) -> None:
        """A close with bytes unread resets the connection, and the client may lose its answer."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER):
                while await self._loop.sock_recv(client, 1 << 16):
                    pass

    async def _pump(
        self, connection: asyncio.Task[None], source: socket.socket, to: socket.socket
    ) -> None:
        with contextlib.suppress(OSError):
            while data := await self._loop.sock_recv(source, 1 << 16):
                if connection in self._talking:
                    self._talking[connection] = self._talking.pop(connection)
                await self._loop.sock_sendall(to, data)
        with contextlib.suppress(OSError):
            to.shutdown(socket.SHUT_WR)


def _admit(connection: asyncio.Task[None], connections: _Connections, most: int) -> None:
    connections[connection] = None
    if len(connections) > most:
        quietest = next(iter(connections))
        del connections[quietest]
        quietest.cancel()


def _listen(host: str, port: int) -> list[socket.socket]:
    """As gRPC does for the serving port: a wildcard means both families, a name every address."""
    if host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():
        both = socket.create_server(
            ("::", port), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True
        )
        listeners = [both]
    else:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        first, *others = dict.fromkeys((family, address[0]) for family, *_, address in found)
        listeners = [socket.create_server((first[1], port), family=first[0], backlog=_BACKLOG)]
        for family, address in others:
            with contextlib.suppress(OSError):
                same_port = (address, listeners[0].getsockname()[1])
                listeners.append(socket.create_server(same_port, family=family, backlog=_BACKLOG))
    for listener in listeners:
        listener.setblocking(False)
    return listeners
