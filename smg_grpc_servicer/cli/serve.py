import argparse
import os
import signal
import sys
import threading

import msgspec

from smg_grpc_servicer.cli.log_start import asked_format, start_log
from smg_grpc_servicer.cli.serve_settings import parse_settings
from smg_grpc_servicer.flags import SETTINGS_ON_STDIN
from smg_grpc_servicer.settings import Settings


def run(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    start_log("supervisor", "warning", asked_format(argv, os.environ))
    settings = _from_the_selftest() if argv == [SETTINGS_ON_STDIN] else parse_settings(parser, argv)
    start_log("supervisor", settings.log_level, settings.log_format)
    # After parsing, so that --help and mistakes answer at once.
    from smg_grpc_servicer.supervisor.start import run_server

    return run_server(settings)


def _from_the_selftest() -> Settings:
    """The server then ends with its input, even if the self-test is killed."""
    settings = msgspec.json.decode(sys.stdin.buffer.readline(), type=Settings)
    lifeline = os.dup(sys.stdin.fileno())

    def end_with_it() -> None:
        os.read(lifeline, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=end_with_it, daemon=True).start()
    return settings
