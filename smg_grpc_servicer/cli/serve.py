import argparse
import os

from smg_grpc_servicer.cli.log_start import asked_format, start_log
from smg_grpc_servicer.cli.serve_settings import parse_settings


def run(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    start_log("supervisor", "warning", asked_format(argv, os.environ))
    settings = parse_settings(parser, argv)
    start_log("supervisor", settings.log_level, settings.log_format)
    # After parsing, so that --help and mistakes answer at once.
    from smg_grpc_servicer.supervisor.start import run_server

    return run_server(settings)
