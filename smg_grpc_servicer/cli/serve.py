import argparse

from smg_grpc_servicer.cli.serve_settings import parse_settings
from smg_grpc_servicer.logs import configure_logging


def run(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    configure_logging("supervisor", "warning")
    settings = parse_settings(parser, argv)
    # After parsing, so that --help and mistakes answer at once.
    from smg_grpc_servicer.supervisor.start import run_server

    return run_server(settings)
