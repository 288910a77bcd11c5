"""A worker's process. Its one argument is the supervisor's pid."""

import sys

import uvloop

from smg_grpc_servicer.descriptors import raise_the_limit
from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.logs.outlet import never_block_on_stderr
from smg_grpc_servicer.shm import args_segment
from smg_grpc_servicer.worker.worker import Worker


def run_worker(supervisor_pid: int) -> str:
    never_block_on_stderr()
    raise_the_limit()
    instance = args_segment.read(supervisor_pid)
    if instance.settings.is_follower:
        raise FatalError("a follower node has no serving port, and so no workers")

    async def run() -> str:
        return await Worker(instance, supervisor_pid).run()

    return uvloop.run(run())


if __name__ == "__main__":
    try:
        # The supervisor prints a failure that it was told of.
        sys.exit(1 if run_worker(int(sys.argv[1])) else 0)
    except FatalError as error:
        sys.exit(f"a worker cannot start: {error}")
