import argparse

from smg_grpc_servicer.cli.serve_settings import parse_settings
from smg_grpc_servicer.logs import configure_logging, never_block_on_stderr


def run(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    never_block_on_stderr()
    configure_logging("supervisor", "warning")
    settings = parse_settings(parser, argv)
    # After parsing, so that --help and mistakes answer at once.
    from smg_grpc_servicer.supervisor.start import run_server

    return run_server(settings)
