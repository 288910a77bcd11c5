"""Builds a gRPC server from plain service objects.

A service has a `DESCRIPTOR` and a coroutine for each of its methods. A unary one returns its
response; a streaming one writes serialized responses. Either may raise RequestError. A service
that takes large requests has a method `parsed_bytes`, which gives its limit.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha import reflection

from smg_grpc_servicer.errors import RequestError, encodable, invalid, one_line
from smg_grpc_servicer.rpc.health_service import Context
from smg_grpc_servicer.rpc.request_size import PARSED_BYTES, check_request_size

logger = logging.getLogger(__name__)

# Called with a method's name, the status that a call of it ended with, and whether the service
# got its request.
CountCall = Callable[[str, str, bool], None]

SERVER_OPTIONS = (
    # The router pings every 30 s, also on an idle connection. gRPC's default answer is GOAWAY.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    # By default gRPC cancels calls at random once 1,000 wait for Python to pick them up.
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
    ("grpc.enable_channelz", 0),
)
# The status travels in HTTP/2 trailers, which clients limit to a few KiB.
_LONGEST_DETAILS_BYTES = 1000
# The second is how a write fails.
CLIENT_HAS_GONE = (asyncio.CancelledError, grpc.aio.InternalError)


def build_server(
    services: Sequence[Any],
    options: Sequence[tuple[str, int]],
    count: Callable[[Any], CountCall | None] = lambda service: None,
    interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
    stand_in: Callable[[str], Any] = lambda path: None,
) -> grpc.aio.Server:
    """`stand_in` may give the handler that takes a method's place."""
    server = grpc.aio.server(options=[*SERVER_OPTIONS, *options], interceptors=interceptors)
    for service in services:
        handlers = {
            method.name: stand_in(f"/{service.DESCRIPTOR.full_name}/{method.name}")
            or _handler(method, service, count(service))
            for method in service.DESCRIPTOR.methods
            # gRPC answers UNIMPLEMENTED for what a newer proto has added.
            if hasattr(service, method.name)
        }
        generic = grpc.method_handlers_generic_handler(service.DESCRIPTOR.full_name, handlers)
        server.add_generic_rpc_handlers([generic])
    names = [service.DESCRIPTOR.full_name for service in services]
    reflection.enable_server_reflection([*names, reflection.SERVICE_NAME], server)
    return server


def _handler(
    method: Any, service: Any, count: CountCall | None
) -> "grpc.RpcMethodHandler[bytes, bytes | None]":
    name, answer = method.name, getattr(service, method.name)
    parsed_bytes = getattr(service, "parsed_bytes", lambda: PARSED_BYTES)

    async def handle(requests: object, context: Context) -> bytes | None:
        code, was_read = "OK", False
        try:
            # No name holds the request, so that the service can let go of it.
            answering = answer(await _read(context, method.input_type, parsed_bytes), context)
            was_read = True
            response = await answering
            return None if response is None else response.SerializeToString()
        except CLIENT_HAS_GONE as error:
            code = status_of(error, context)
            raise asyncio.CancelledError from None
        except RequestError as error:
            code, details, trailers = error.code, error.message, error.trailers
        except Exception as error:
            logger.exception("%s failed", name)
            code, details, trailers = "INTERNAL", one_line(error), ()
        finally:
            if count is not None:
                count(name, code, was_read)
        return await context.abort(grpc.StatusCode[code], _short_enough(details), trailers)

    # The same on the wire. With a unary handler, gRPC holds the request until the call ends.
    if method.server_streaming:
        return grpc.stream_stream_rpc_method_handler(handle)
    return grpc.stream_unary_rpc_method_handler(handle)


def _short_enough(details: str) -> str:
    """On the wire, a byte that is not printable ASCII takes three."""
    text = encodable(details[:_LONGEST_DETAILS_BYTES])
    sizes = (1 if " " <= each <= "~" and each != "%" else 3 * len(each.encode()) for each in text)
    kept = sum(total <= _LONGEST_DETAILS_BYTES for total in itertools.accumulate(sizes))
    return text[:kept]


async def _read(context: Context, kind: Any, parsed_bytes: Callable[[], int]) -> Any:
    payload = await context.read()
    if not isinstance(payload, bytes):
        # The client has left, or gRPC has refused the message for its size.
        raise asyncio.CancelledError
    try:
        check_request_size(payload, kind, parsed_bytes())
        return GetMessageClass(kind).FromString(payload)
    except DecodeError:
        raise invalid(f"the request is not a valid {kind.name}") from None


def status_of(error: BaseException, context: Context) -> str:
    if not isinstance(error, CLIENT_HAS_GONE):
        return error.code if isinstance(error, RequestError) else "INTERNAL"
    remaining = context.time_remaining()
    # The client's own timer usually fires first, and its cancellation arrives just early.
    return "DEADLINE_EXCEEDED" if remaining is not None and remaining < 0.05 else "CANCELLED"
