"""What the metrics port answers: /metrics, and the admin routes."""

import asyncio
import functools
import gzip
import logging
from collections.abc import Callable, Coroutine, Iterable
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from prometheus_client.core import Metric
from prometheus_client.exposition import choose_encoder, gzip_accepted
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from smg_grpc_servicer.control.catalog import CATALOG, Entry
from smg_grpc_servicer.control.service import Perform
from smg_grpc_servicer.errors import RequestError, invalid, one_line
from smg_grpc_servicer.rpc import http
from smg_grpc_servicer.rpc.auth import authorize
from smg_grpc_servicer.settings import Settings

logger = logging.getLogger(__name__)

T = TypeVar("T")
Metrics = Callable[[], Iterable[Metric]]

_LARGEST_BODY = 1 << 16
_STATUSES = {
    "INVALID_ARGUMENT": HTTPStatus.BAD_REQUEST,
    "FAILED_PRECONDITION": HTTPStatus.BAD_REQUEST,
    "UNAUTHENTICATED": HTTPStatus.UNAUTHORIZED,
    "PERMISSION_DENIED": HTTPStatus.FORBIDDEN,
    "UNAVAILABLE": HTTPStatus.SERVICE_UNAVAILABLE,
    "DEADLINE_EXCEEDED": HTTPStatus.GATEWAY_TIMEOUT,
}


class Routes:
    """Made on the supervisor's loop, and served on another.

    `own_metrics` and `perform` are called on the supervisor's loop, `engine_metrics` in a thread.
    """

    def __init__(
        self, settings: Settings, own_metrics: Metrics, engine_metrics: Metrics, perform: Perform
    ) -> None:
        self._settings = settings
        self._own_metrics = own_metrics
        self._engine_metrics = engine_metrics
        self._perform = perform
        self._supervisors_loop = asyncio.get_running_loop()
        # So that a probe waits behind one scrape at most.
        self._one_scrape = asyncio.Lock()
        routes = [Route("/metrics", self._scrape)]
        for entry in CATALOG:
            routes += [Route(entry.route, functools.partial(self._admin, entry), methods=["POST"])]
        self.application = Starlette(
            routes=routes, exception_handlers={404: _no_such_route, 405: _no_such_route}
        )
        self.application.router.redirect_slashes = False

    async def _scrape(self, request: Request) -> Response:
        async def own_metrics() -> list[Metric]:
            return list(self._own_metrics())

        leaving = asyncio.create_task(_until_gone(request))
        try:
            async with self._one_scrape:
                if leaving.done():
                    return Response()
                own = await self._on_supervisors_loop(own_metrics())
                return await asyncio.to_thread(self._render, own, request.headers)
        except Exception as error:
            logger.exception("a scrape failed")
            return _text(HTTPStatus.INTERNAL_SERVER_ERROR, f"{one_line(error)}\n")
        finally:
            leaving.cancel()

    def _render(self, own: list[Metric], asked: Headers) -> Response:
        encode, content_type = choose_encoder(asked.get("Accept", ""))
        body = encode(http.Collected([*own, *self._engine_metrics()]))
        headers = {"Content-Type": content_type}
        if gzip_accepted(asked.get("Accept-Encoding", "")):
            body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
        return Response(body, headers=headers)

    async def _admin(self, entry: Entry, request: Request) -> Response:
        async def perform(fields: dict[str, Any]) -> str:
            return entry.message_of(await self._perform(entry.parse(fields)))

        try:
            body, authorization = await _body(request), request.headers.get("Authorization", "")
            authorize(self._settings, authorization, is_control=True, is_private=True)
            fields = {**entry.route_defaults, **_given_fields(body)}
            status, message = HTTPStatus.OK, await self._on_supervisors_loop(perform(fields))
        except RequestError as error:
            status = _STATUSES.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR)
            message = error.message
        except Exception as error:
            logger.exception("%s failed", entry.route)
            status, message = HTTPStatus.INTERNAL_SERVER_ERROR, one_line(error)
        reply = entry.reply(status is HTTPStatus.OK, message)
        if isinstance(reply, str):
            return _text(status, reply)
        encoded = b"" if reply is None else msgspec.json.encode(reply)
        return Response(encoded, status, {"Content-Type": "application/json"})

    async def _on_supervisors_loop(self, work: Coroutine[Any, Any, T]) -> T:
        running = asyncio.run_coroutine_threadsafe(work, self._supervisors_loop)
        return await asyncio.wrap_future(running)


async def _no_such_route(request: Request, error: Exception) -> Response:
    if request.method == "POST":
        routes = ", ".join(entry.route for entry in CATALOG)
        return _text(HTTPStatus.NOT_FOUND, f"Try one of {routes}.\n")
    return _text(HTTPStatus.NOT_FOUND, "Try /metrics.\n")


def _text(status: HTTPStatus, text: str) -> Response:
    return Response(text, status, {"Content-Type": "text/plain"})


async def _until_gone(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _body(request: Request) -> bytes:
    too_large = invalid(f"the body may have at most {_LARGEST_BODY} bytes")
    # Before the first read, which tells a client that waits for "100 Continue" to send it all.
    if int(request.headers.get("Content-Length", 0)) > _LARGEST_BODY:
        raise too_large
    body = b""
    try:
        async with asyncio.timeout(http.CLIENT_PATIENCE):
            async for piece in request.stream():
                body += piece
                if len(body) > _LARGEST_BODY:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise invalid(f"the body did not arrive within {http.CLIENT_PATIENCE:g} s") from None
    return body


def _given_fields(body: bytes) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(body or b"{}", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid(f"the body is not a JSON object: {error}") from None
    return {name: value for name, value in fields.items() if value is not None}
