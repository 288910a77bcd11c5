"""Sets up the log of a command that serves, before its other flags can give a warning or fail."""

import argparse
from collections.abc import Mapping

from smg_grpc_servicer.flags import LOG_FORMAT_FLAG, environment_variable
from smg_grpc_servicer.logs.capture import capture_other_output
from smg_grpc_servicer.logs.lines import configure_logging
from smg_grpc_servicer.logs.outlet import never_block_on_stderr


def asked_format(argv: list[str], environment: Mapping[str, str]) -> str:
    """A bad value is left for the command's own parser to refuse."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    default = environment.get(environment_variable(LOG_FORMAT_FLAG))
    parser.add_argument(LOG_FORMAT_FLAG.option, nargs="?", default=default)
    parser.add_argument("-h", "--help", action="store_true")
    parsed = parser.parse_known_args(argv)[0]
    return "json" if str(parsed.log_format).lower() == "json" and not parsed.help else "text"


def start_log(process: str, level: str, log_format: str) -> None:
    never_block_on_stderr()
    if log_format == "json":
        capture_other_output()
    configure_logging(process, level, log_format)
