"""The metrics port: /metrics, and the admin routes. It runs in threads of its own."""

import asyncio
import socket
import socketserver
import threading
from collections.abc import Callable, Coroutine, Iterable
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from prometheus_client.core import Metric
from prometheus_client.exposition import MetricsHandler
from prometheus_client.registry import Collector

from smg_grpc_servicer.control.catalog import CATALOG, Entry
from smg_grpc_servicer.control.service import Perform
from smg_grpc_servicer.errors import RequestError, invalid
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.calls import AdminOperation, Result
from smg_grpc_servicer.rpc.auth import authorize
from smg_grpc_servicer.supervisor.connection_limiter import ConnectionLimiter
from smg_grpc_servicer.supervisor.metrics import engine_metrics

T = TypeVar("T")

_ROUTES = {entry.route: entry for entry in CATALOG}
_LARGEST_BODY = 1 << 16
# Each has a thread.
_MOST_CLIENTS = 64
_STATUSES = {
    "INVALID_ARGUMENT": HTTPStatus.BAD_REQUEST,
    "FAILED_PRECONDITION": HTTPStatus.BAD_REQUEST,
    "UNAUTHENTICATED": HTTPStatus.UNAUTHORIZED,
    "PERMISSION_DENIED": HTTPStatus.FORBIDDEN,
    "UNAVAILABLE": HTTPStatus.SERVICE_UNAVAILABLE,
    "DEADLINE_EXCEEDED": HTTPStatus.GATEWAY_TIMEOUT,
}


class MetricsServer(socketserver.ThreadingTCPServer, Collector):
    daemon_threads = True
    address_family = socket.AF_UNIX
    request_queue_size = 128

    def __init__(
        self,
        instance: Instance,
        own_metrics: Callable[[], list[Metric]],
        perform: Perform | None = None,
    ) -> None:
        self._perform = perform
        self.instance = instance
        self._own_metrics = own_metrics
        self._loop = asyncio.get_running_loop()
        settings, inner_address = instance.settings, f"\0smg-servicer-{instance.id}-metrics"
        super().__init__(inner_address, _Handler)  # type: ignore[arg-type]
        self.door = ConnectionLimiter(
            settings.host, settings.metrics_port or 0, inner_address, _MOST_CLIENTS
        )
        threading.Thread(target=self.serve_forever, args=(3600,), daemon=True).start()

    def collect(self) -> Iterable[Metric]:
        async def on_the_loop() -> list[Metric]:
            return self._own_metrics()

        return [*self._run(on_the_loop()), *engine_metrics(self.instance.engine_metrics_dir)]

    def admin(self, operation: AdminOperation) -> Result:
        async def call() -> Result:
            assert self._perform is not None
            return await self._perform(operation)

        return self._run(call())

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


class _Handler(MetricsHandler):
    server: MetricsServer
    # For a client that connects and then says nothing.
    timeout = 10

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True

    def do_GET(self) -> None:
        if self.path.partition("?")[0] == "/metrics":
            # Without the query, which asks the library for a filter that our collector lacks.
            self.path, self.registry = "/metrics", self.server
            super().do_GET()
        else:
            self._reply(HTTPStatus.NOT_FOUND, b"Try /metrics.\n")

    def do_POST(self) -> None:
        path = self.path.partition("?")[0]
        if path in _ROUTES:
            self._admin(_ROUTES[path])
        else:
            routes = ", ".join(_ROUTES)
            self._reply(HTTPStatus.NOT_FOUND, f"Try one of {routes}.\n".encode())

    def _admin(self, entry: Entry) -> None:
        try:
            body, authorization = self._body(), self.headers.get("Authorization", "")
            settings = self.server.instance.settings
            authorize(settings, authorization, is_control=True, is_private=True)
            operation = entry.parse({**entry.route_defaults, **_given_fields(body)})
            status, message = HTTPStatus.OK, entry.message_of(self.server.admin(operation))
        except RequestError as error:
            status = _STATUSES.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR)
            message = error.message
        reply = entry.reply(status is HTTPStatus.OK, message)
        if isinstance(reply, str):
            self._reply(status, reply.encode())
        else:
            encoded = b"" if reply is None else msgspec.json.encode(reply)
            self._reply(status, encoded, "application/json")

    def _body(self) -> bytes:
        length = self.headers.get("Content-Length", "0")
        if (
            "Transfer-Encoding" in self.headers
            or not length.isdecimal()
            or int(length) > _LARGEST_BODY
        ):
            raise invalid(f"the body needs a Content-Length of at most {_LARGEST_BODY}")
        return self.rfile.read(int(length))

    def _reply(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _given_fields(body: bytes) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(body or b"{}", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid(f"the body is not a JSON object: {error}") from None
    return {name: value for name, value in fields.items() if value is not None}
