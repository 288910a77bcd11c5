import argparse
from typing import Any
from urllib.parse import urlsplit

import uvloop

from smg_grpc_servicer.cli import client
from smg_grpc_servicer.cli.log_start import asked_format, start_log
from smg_grpc_servicer.descriptors import raise_the_limit
from smg_grpc_servicer.errors import FatalError, quoted
from smg_grpc_servicer.flags import RELAY_FLAGS
from smg_grpc_servicer.relay.coordinator import Coordinator
from smg_grpc_servicer.relay.messages import RelaySettings, Source


def run(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    start_log("relay", "warning", asked_format(argv, {}))
    settings = parse_settings(parser, argv)
    start_log("relay", settings.log_level, settings.log_format)
    raise_the_limit()

    async def relay() -> int:
        return await Coordinator(settings).run()

    return uvloop.run(relay())


def parse_settings(parser: argparse.ArgumentParser, argv: list[str]) -> RelaySettings:
    parser.add_argument(
        "--replicas",
        required=True,
        metavar="ADDRESS[,ADDRESS...]",
        help="each as HOST:PORT. A name stands for all of its addresses, as they come and go",
    )
    for flag in RELAY_FLAGS:
        default = getattr(RelaySettings(), flag.name)
        shown = f" (default: {default})" if default else ""
        parser.add_argument(flag.option, metavar="VALUE", help=flag.help + shown)
    client.add_connection_flags(parser)
    args = parser.parse_args(argv)
    values: dict[str, Any] = {}
    for flag in RELAY_FLAGS:
        try:
            if flag.parse and (text := getattr(args, flag.name)) is not None:
                values[flag.name] = flag.parse(text)
        except ValueError as error:
            raise FatalError(f"{flag.option} {error}") from None
    sources = [_source(word) for word in args.replicas.replace(",", " ").split()]
    if not sources or len(set(sources)) < len(sources):
        raise FatalError("--replicas must name one replica or more, and each only once")
    key = args.api_key.strip() if args.api_key else None
    return RelaySettings(replicas=sources, api_key=key, tls=client.tls_files(args), **values)


def _source(word: str) -> Source:
    try:
        parts = urlsplit("//" + word.removeprefix("grpc://").removesuffix("/"))
        if parts.hostname and parts.port and not (parts.path or parts.username):
            parts.hostname.encode("idna")
            return Source(parts.hostname, parts.port)
    except ValueError:
        pass
    raise FatalError(f"--replicas has {quoted(word)}, which is not HOST:PORT or [IPV6]:PORT")
