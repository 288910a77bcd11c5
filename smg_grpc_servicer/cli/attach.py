import argparse

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.worker.__main__ import run_worker


def run(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("pid", type=int, help="the pid of the server's supervisor")
    if failure := run_worker(parser.parse_args(argv).pid):
        raise FatalError(failure)
    return 0
