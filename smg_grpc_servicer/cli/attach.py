import argparse

from smg_grpc_servicer.cli.log_start import start_log
from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.shm import args_segment
from smg_grpc_servicer.worker.__main__ import run_worker


def run(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("pid", type=int, help="the pid of the server's supervisor")
    pid = parser.parse_args(argv).pid
    settings = args_segment.read(pid).settings
    start_log("worker", settings.log_level, settings.log_format)
    if failure := run_worker(pid):
        raise FatalError(failure)
    return 0
