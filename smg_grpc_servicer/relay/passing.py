"""Passes a call on as it came, and its answer back."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import grpc

from smg_grpc_servicer.relay.replica import Metadata, Replica
from smg_grpc_servicer.rpc.health_service import Context

# A refusal has no headers, and gRPC does not say whether any came. Its status is right behind.
_FOR_A_REFUSAL = 0.05


class Status(NamedTuple):
    code: grpc.StatusCode
    details: str = ""
    trailers: Metadata = ()

    def trailer(self, name: str) -> Any:
        return dict(self.trailers).get(name)


OK = Status(grpc.StatusCode.OK)


def unavailable(details: str) -> Status:
    return Status(grpc.StatusCode.UNAVAILABLE, details)


def is_down(replica: Replica) -> Status:
    cause = f": {replica.trouble}" if replica.condition == "unreachable" else ""
    return unavailable(f"the replica at {replica.address} is {replica.condition}{cause}")


def headers_of(context: Context) -> Metadata:
    return [(name, value) for name, value in context.invocation_metadata() or ()]


async def status_of(call: Any) -> Status:
    return Status(await call.code(), await call.details(), tuple(await call.trailing_metadata()))


async def end_with(status: Status, context: Context) -> None:
    if status.code is not grpc.StatusCode.OK:
        await context.abort(status.code, status.details, tuple(status.trailers))
    elif status.trailers:
        context.set_trailing_metadata(tuple(status.trailers))


async def requests_of(context: Context) -> AsyncIterator[bytes]:
    while isinstance(request := await context.read(), bytes):
        yield request


async def pass_back(call: Any, context: Context) -> Status:
    """A router takes headers for success, so they go ahead only where the replica's did."""
    first = asyncio.ensure_future(call.read())
    try:
        headers = await call.initial_metadata()
        await asyncio.wait([first], timeout=_FOR_A_REFUSAL)
        if headers or not first.done():
            await context.send_initial_metadata(tuple(headers))
        response = await first
        while isinstance(response, bytes):
            await context.write(response)
            response = await call.read()
    except grpc.aio.AioRpcError:
        pass
    finally:
        call.cancel()
        if not first.cancel() and not first.cancelled():
            first.exception()  # Or asyncio logs it as never retrieved.
    return await status_of(call)
