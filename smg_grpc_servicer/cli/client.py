"""What the commands that call a server share."""

import argparse
import os
from pathlib import Path

import grpc

from smg_grpc_servicer.errors import FatalError

SERVING_ADDRESS = "127.0.0.1:30000"


def health_address() -> str:
    port = os.environ.get("SMG_SERVICER_HEALTH_PORT", "").strip().lower()
    if port in ("0", "off"):
        return SERVING_ADDRESS
    return f"127.0.0.1:{port if port.isdecimal() else 30002}"


def add_connection_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--api-key",
        default=os.environ.get("SMG_SERVICER_API_KEY"),
        help="for the serving port (default: $SMG_SERVICER_API_KEY)",
    )
    parser.add_argument("--ca-cert", metavar="FILE", help="use TLS, and trust this certificate")
    parser.add_argument("--cert", metavar="FILE", help="our certificate, for mutual TLS")
    parser.add_argument("--key", metavar="FILE", help="its private key")


def open_channel(args: argparse.Namespace) -> grpc.Channel:
    address = args.address.removeprefix("grpc://")
    if address.isdigit():
        address = f"127.0.0.1:{address}"
    # A proxy variable meant for downloads would swallow a probe of this very machine.
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 1000)]
    if (files := tls_files(args)) is None:
        return grpc.insecure_channel(address, options)
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*files), options)


def tls_files(args: argparse.Namespace) -> tuple[bytes | None, bytes | None, bytes | None] | None:
    """In the order of `grpc.ssl_channel_credentials`. None for plaintext."""

    def read(name: str | None) -> bytes | None:
        return Path(name).read_bytes() if name else None

    if not (args.ca_cert or args.cert):
        return None
    try:
        return read(args.ca_cert), read(args.key), read(args.cert)
    except OSError as error:
        raise FatalError(f"cannot read {error.filename}: {error.strerror}") from None


def metadata(args: argparse.Namespace) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {args.api_key.strip()}"),) if args.api_key else ()


def call_failed(args: argparse.Namespace, error: grpc.RpcError) -> FatalError:
    return FatalError(f"{args.address}: {error.code().name}: {error.details()}")
