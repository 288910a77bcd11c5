"""The loopback port that stands for one replica."""

import asyncio
import contextlib
import functools
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import StringValue
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.relay import passing
from smg_grpc_servicer.relay.passing import OK, Status, headers_of
from smg_grpc_servicer.relay.replica import Replica
from smg_grpc_servicer.relay.stream import GENERATE, Carriage, RelayedStream
from smg_grpc_servicer.rpc.health_service import Context
from smg_grpc_servicer.rpc.server import SERVER_OPTIONS

_ABORT = "/sglang.grpc.scheduler.SglangScheduler/Abort"
_EMBED = "/sglang.grpc.scheduler.SglangScheduler/Embed"
# The one method that takes several requests.
_REFLECTION = "/ServerReflectionInfo"
_DRAINING = passing.unavailable("the relay is draining")
_ABORT_PATIENCE = 2.0
# For the `complete` of a replica that has just answered an Abort.
_FOR_THE_LAST_RESPONSE = 0.5
_STOP_GRACE = 0.5


class Port(grpc.GenericRpcHandler):
    def __init__(self, number: int, replica: Replica, shared: Carriage) -> None:
        """Raises RuntimeError if it cannot listen."""
        self._replica = replica
        self._shared = shared
        # In the order of their arrival.
        self.streams: dict[RelayedStream, None] = {}
        self._embeds = 0
        self.is_draining = False
        options = (
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", shared.settings.max_message_mib << 20),
        )
        self._server = grpc.aio.server(handlers=[self], options=[*SERVER_OPTIONS, *options])
        self._server.add_insecure_port(f"127.0.0.1:{number}")
        self.open = self._server.start

    @property
    def is_idle(self) -> bool:
        return not (self.streams or self._embeds)

    async def close(self) -> None:
        for stream in self.streams:
            stream.end(passing.unavailable("the relay has shut down"))
        await self._server.stop(_STOP_GRACE)

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        handle = functools.partial(self._handle, handler_call_details.method)
        return grpc.stream_stream_rpc_method_handler(handle)

    async def _handle(self, method: str, requests: object, context: Context) -> None:
        try:
            status = await self._answer(method, context)
        except grpc.aio.InternalError:
            # How a write fails when the client has gone.
            raise asyncio.CancelledError from None
        await passing.end_with(status, context)

    async def _answer(self, method: str, context: Context) -> Status:
        if method == _ABORT:
            return await self._abort(await _request_of(context), context)
        if self.is_draining:
            return _DRAINING
        if method == GENERATE:
            return await self._generate(context)
        self._embeds += method == _EMBED
        try:
            return await self._pass_through(method, context)
        finally:
            self._embeds -= method == _EMBED

    async def _generate(self, context: Context) -> Status:
        request = await _request_of(context)
        stream = RelayedStream(request, _request_id(request), self._replica, context, self._shared)
        self.streams[stream] = None
        del request
        try:
            return await stream.run()
        finally:
            del self.streams[stream]

    async def _pass_through(self, method: str, context: Context) -> Status:
        replica, headers, timeout = self._replica, headers_of(context), context.time_remaining()
        # The router's GetLoads has no deadline, and one that hangs holds up the others.
        if replica.is_down:
            return passing.is_down(replica)
        if method.endswith(_REFLECTION):
            start: Any = replica.channel.stream_stream(method)
            call = start(passing.requests_of(context), metadata=headers, timeout=timeout)
        else:
            if method == _EMBED:
                headers = [*headers, *self._shared.fleet.convictions_header()]
            call = replica.call(method, await _request_of(context), headers, timeout)
        return await passing.pass_back(call, context)

    async def _abort(self, request: bytes, context: Context) -> Status:
        home, headers, request_id = self._replica, headers_of(context), _request_id(request)
        # Only a replica knows the keys. The one that started a stream is good enough to end it.
        key = dict(headers).get("authorization")
        streams = [
            stream
            for stream in self.streams
            if request_id and stream.request_id == request_id
            if dict(stream.headers).get("authorization") == key
        ]
        for stream in streams:
            stream.is_aborted = True
            stream.note_its_caller_left()
        if all(stream.replica is home for stream in streams) and not home.is_down:
            call = home.call(_ABORT, request, headers, context.time_remaining())
            return await passing.pass_back(call, context)
        if not streams:
            return passing.is_down(home)
        replicas = {each.replica for each in streams if each.replica and not each.replica.is_down}
        for stream in streams:
            # Also in case the Abort overtakes its Resume.
            wait = _ABORT_PATIENCE + _FOR_THE_LAST_RESPONSE if stream.replica in replicas else 0
            asyncio.get_running_loop().call_later(wait, stream.interrupt)
        calls = [each.call(_ABORT, request, headers, _ABORT_PATIENCE) for each in replicas]
        await asyncio.gather(*(call.read() for call in calls), return_exceptions=True)
        reply = pb.AbortResponse(success=True, message=f"aborted {len(streams)} moved streams")
        await context.write(reply.SerializeToString())
        return OK


async def _request_of(context: Context) -> bytes:
    request = await context.read()
    if not isinstance(request, bytes):
        # The client has left, or gRPC has refused the message for its size.
        raise asyncio.CancelledError
    return request


def _request_id(request: bytes) -> str:
    """It is the first field of a Generate and of an Abort, and nothing else need be parsed."""
    with contextlib.suppress(DecodeError):
        return StringValue.FromString(request).value
    return ""
