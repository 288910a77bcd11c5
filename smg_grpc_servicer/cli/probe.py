import argparse
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from smg_grpc_servicer.cli import client


def run(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument(
        "address", nargs="?", default=client.health_address(), help="default: %(default)s"
    )
    parser.add_argument("--service", default="readiness", help="or liveness, or startup")
    parser.add_argument("--timeout", type=float, default=1.0, help="seconds (default: %(default)s)")
    parser.add_argument(
        "--local",
        action="store_true",
        help="in place of an address: the first server of this container, whatever its ports",
    )
    client.add_connection_flags(parser)
    args = parser.parse_args(argv)
    if args.local:
        args.address = _local_address()
    try:
        with client.open_channel(args) as channel:
            request = HealthCheckRequest(service=args.service)
            stub: Any = HealthStub(channel)
            status = stub.Check(request, timeout=args.timeout).status
    except grpc.RpcError as error:
        raise client.call_failed(args, error) from None
    print(HealthCheckResponse.ServingStatus.Name(status))
    return 0 if status == HealthCheckResponse.SERVING else 1


def _local_address() -> str:
    # Imported here, so that a probe with an address starts fast.
    from smg_grpc_servicer.shm.args_segment import first_running

    settings = first_running().settings
    loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return settings.address(settings.health_port or settings.port, loopback)
