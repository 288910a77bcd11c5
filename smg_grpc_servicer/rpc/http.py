"""Serves an ASGI application on a side port, from a thread with an event loop of its own.

Whatever its clients send is read and parsed there, and not on the loop that answers probes.
"""

import asyncio
import concurrent.futures
import socket
import threading
from collections.abc import Iterable

import uvicorn
import uvloop
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from smg_grpc_servicer.rpc.connection_limiter import ConnectionLimiter

# Seconds for a request's head, and again for its body.
CLIENT_PATIENCE = 10.0
_PATIENCE_AT_CLOSE = 1.0
_LARGEST_HEAD = 1 << 16
_MOST_CLIENTS = 64


class HttpPort:
    def __init__(self, application: ASGIApp, inner_address: str) -> None:
        self._inner_address = inner_address
        self._config = uvicorn.Config(
            application,
            http=_ImpatientProtocol,
            h11_max_incomplete_event_size=_LARGEST_HEAD,
            # Kept alive, idle connections would push out a long admin call, which is quieter.
            headers=[("Connection", "close")],
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            date_header=False,
            # It would log each malformed request. The application logs its own failures.
            log_config=None,
            log_level="critical",
            access_log=False,
            # Or it reads $WEB_CONCURRENCY.
            workers=1,
        )
        self._closing: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread: threading.Thread | None = None

    async def open(self, host: str, port: int) -> int:
        """Return the port's number, or raise OSError."""
        opened: concurrent.futures.Future[int] = concurrent.futures.Future()
        serving = self._serve(host, port, opened)
        self._thread = threading.Thread(target=uvloop.run, args=(serving,), daemon=True)
        self._thread.start()
        return await asyncio.wrap_future(opened)

    async def close(self) -> None:
        """Afterwards no request turns to the caller's loop, which may be about to end."""
        self._closing.set_result(None)
        if self._thread is not None:
            await asyncio.to_thread(self._thread.join, _PATIENCE_AT_CLOSE)

    async def _serve(self, host: str, port: int, opened: concurrent.futures.Future[int]) -> None:
        with socket.socket(socket.AF_UNIX) as inner:
            try:
                inner.bind(self._inner_address)
                inner.listen()
                limiter = ConnectionLimiter(host, port, self._inner_address, _MOST_CLIENTS)
            except OSError as error:
                opened.set_exception(error)
                return
            opened.set_result(limiter.port)
            serving = asyncio.create_task(_QuietServer(self._config).serve([inner]))
            await asyncio.wrap_future(self._closing)
            serving.cancel()


class Collected(Collector):
    """Series that have been drawn already, as prometheus_client's encoders take them."""

    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


class _QuietServer(uvicorn.Server):
    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, to look for signals that never come here."""
        await self.on_tick(0)
        await asyncio.Event().wait()


class _ImpatientProtocol(H11Protocol):
    """uvicorn would wait for ever for the rest of a request's head."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_is_due = self.loop.call_later(CLIENT_PATIENCE, self._close_unless_asked)

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_is_due.cancel()
        super().connection_lost(exc)

    def _close_unless_asked(self) -> None:
        if self.cycle is None:
            self.transport.close()
