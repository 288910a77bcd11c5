"""The admin commands. Their flags are the fields of their operations."""

import argparse
import asyncio
import os
from typing import Any

import grpc
import msgspec
from google.protobuf.message_factory import GetMessageClass
from msgspec import inspect

from smg_grpc_servicer.cli import client
from smg_grpc_servicer.control.catalog import CATALOG, Entry
from smg_grpc_servicer.errors import FatalError, RequestError
from smg_grpc_servicer.ipc.calls import AdminOperation
from smg_grpc_servicer.ipc.manager_client import call_once
from smg_grpc_servicer.proto import admin_pb2, admin_pb2_grpc
from smg_grpc_servicer.proto.status_pb2 import GetStatusRequest
from smg_grpc_servicer.proto.status_pb2_grpc import StatusStub

# Given before the address, without a flag.
_POSITIONAL = {"model_path": None, "log_level": "?", "lora_name": None, "lora_path": None}
_WAIT_BY_DEFAULT = 3600.0


def run(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    entry = next(each for each in CATALOG if parser.prog.endswith(f" {each.command}"))
    _add_flags(parser, entry)
    args = parser.parse_intermixed_args(argv)
    try:
        given = {name: getattr(args, name) for name in entry.operation.__struct_fields__}
        operation = entry.parse(given)
        print(_call(entry, operation, args))
    except RequestError as error:
        raise FatalError(f"{error.code}: {error.message}") from None
    except grpc.RpcError as error:
        raise client.call_failed(args, error) from None
    return 0


def _call(entry: Entry, operation: AdminOperation, args: argparse.Namespace) -> str:
    args.api_key = args.admin_api_key or args.api_key
    with client.open_channel(args) as channel:
        metadata = client.metadata(args)
        status = StatusStub(channel).GetStatus(GetStatusRequest(), timeout=5, metadata=metadata)
        # The name has the instance's id in it, so it exists only on the server's machine.
        is_its_own = status.admin_socket.endswith(f"/smg-servicer-{status.instance_id}/admin")
        if is_its_own and os.access(status.admin_socket, os.W_OK):
            return entry.message_of(asyncio.run(call_once(status.admin_socket, operation)))
        method = admin_pb2.DESCRIPTOR.services_by_name["Admin"].methods_by_name[entry.rpc]
        request = GetMessageClass(method.input_type)(**msgspec.structs.asdict(operation))
        call = getattr(admin_pb2_grpc.AdminStub(channel), entry.rpc)
        return str(call(request, metadata=metadata).message)


def _add_flags(parser: argparse.ArgumentParser, entry: Entry) -> None:
    struct = inspect.type_info(entry.operation)
    assert isinstance(struct, inspect.StructType)
    for field in struct.fields:
        options = _options(field)
        if field.name in _POSITIONAL:
            nargs: Any = _POSITIONAL[field.name]
            parser.add_argument(field.name, nargs=nargs, **options)
        else:
            parser.add_argument(f"--{field.name.replace('_', '-')}", **options)
    # Not %(default)s, which argparse cannot fill in while it parses intermixed arguments.
    address = client.health_address()
    parser.add_argument("address", nargs="?", default=address, help=f"default: {address}")
    parser.add_argument(
        "--admin-api-key",
        default=os.environ.get("SMG_SERVICER_ADMIN_API_KEY"),
        help="from another machine (default: $SMG_SERVICER_ADMIN_API_KEY)",
    )
    client.add_connection_flags(parser)


def _options(field: inspect.Field) -> dict[str, Any]:
    kind, summary = field.type, ""
    if isinstance(kind, inspect.Metadata):
        summary = (kind.extra_json_schema or {}).get("description", "")
        kind = kind.type
    if isinstance(kind, inspect.UnionType):
        kind = kind.types[0]
    if field.default and not field.required:
        summary += f" (default: {field.default})"
    options: dict[str, Any] = {"help": summary}
    match kind:
        case inspect.BoolType():
            options["action"] = argparse.BooleanOptionalAction
        case inspect.IntType():
            options["type"] = int
        case inspect.ListType():
            options["action"] = "append"
        case inspect.LiteralType():
            options |= {"choices": kind.values, "type": type(kind.values[0])}
        case inspect.FloatType():
            options |= {
                "type": float,
                "nargs": "?",
                "const": _WAIT_BY_DEFAULT,
                "metavar": "SECONDS",
            }
    return options
