"""Picks the command. Only that one is imported, so that `probe` starts fast."""

import argparse
import importlib
import sys

from smg_grpc_servicer import __version__
from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.logs.lines import print_last_words

_COMMANDS = {
    "serve": "start SGLang's schedulers and serve them over gRPC",
    "relay": "stand between a router and replicas, and move the streams of one that is lost",
    "selftest": "try a server with the flags of serve, on this model and this hardware",
    "generate": "stream a completion from a running server",
    "status": "show a server's phase, verdicts, ranks and workers",
    "probe": "exit 0 if a health service says SERVING, and 1 if not",
    "attach": "add a worker to a running server",
    "download": "fetch models or adapters into the hub's cache, ahead of a start",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="smg-servicer", description="A gRPC gateway in front of SGLang's schedulers."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    summaries = dict(_COMMANDS)
    if sys.argv[1:2] != ["probe"]:
        from smg_grpc_servicer.control.catalog import CATALOG

        summaries |= {entry.command: entry.summary for entry in CATALOG}
    for name, summary in summaries.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(sys.argv[1:2]).command
    module = name if name in _COMMANDS else "admin"
    command = importlib.import_module(f"smg_grpc_servicer.cli.{module}")
    own_parser = argparse.ArgumentParser(
        prog=f"smg-servicer {name}", description=summaries[name], allow_abbrev=False
    )
    try:
        sys.exit(command.run(own_parser, sys.argv[2:]))
    except FatalError as error:
        print_last_words(f"{error.context}error: {error}")
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        sys.stdout = None
        sys.exit(141)
