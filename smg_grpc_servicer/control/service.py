"""smg.servicer.v1.Admin, on any port. The supervisor does the work."""

import functools
from collections.abc import Awaitable, Callable

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from smg_grpc_servicer.control.catalog import CATALOG, Entry
from smg_grpc_servicer.ipc.calls import Operation, Result
from smg_grpc_servicer.proto import admin_pb2

Perform = Callable[[Operation], Awaitable[Result]]


class AdminService:
    DESCRIPTOR = admin_pb2.DESCRIPTOR.services_by_name["Admin"]

    def __init__(self, perform: Perform) -> None:
        self._perform = perform
        for entry in CATALOG:
            setattr(self, entry.rpc, functools.partial(self._answer, entry))

    async def _answer(
        self, entry: Entry, request: Message, context: object
    ) -> admin_pb2.AdminResponse:
        operation = entry.parse(MessageToDict(request, preserving_proto_field_name=True))
        return admin_pb2.AdminResponse(message=entry.message_of(await self._perform(operation)))
