"""The check that a server which has ended holds no memory."""

import asyncio
import time

from smg_grpc_servicer.selftest.findings import CheckError, DoesNotApplyError, Finding, passed
from smg_grpc_servicer.selftest.processes import LOOK_EVERY, survivors
from smg_grpc_servicer.selftest.subject import Subject
from smg_grpc_servicer.shm.names import SHM_DIR
from smg_grpc_servicer.shm.sweep import instance_files

# Less than the smallest CUDA context.
_SLACK_MIB = 128
_SECONDS_TO_GIVE_BACK = 30


async def memory(subject: Subject) -> Finding:
    """It ends the server, so it comes last."""
    server, idle = subject.server, subject.idle_gpu_mib
    busy = await subject.offline.used_gpu_mib() if isinstance(idle, list) else []
    await server.stop()
    if left := await survivors(server.family, _SECONDS_TO_GIVE_BACK):
        raise CheckError(f"processes outlived the server: {', '.join(p.name() for p in left)}")
    if files := [path.name for id_ in server.instance_ids for path in instance_files(id_)]:
        raise CheckError(f"the server left files in {SHM_DIR}: {', '.join(files)}")
    if subject.args["device"] == "cpu":
        return passed(f"none of its {len(server.family)} processes is left, and no shared memory")
    if isinstance(idle, str) or not idle:
        raise DoesNotApplyError(f"the device's memory cannot be read: {idle or 'it is no GPU'}")
    taken = {
        gpu: used - idle[gpu] for gpu, used in enumerate(busy) if used > idle[gpu] + _SLACK_MIB
    }
    if not taken:
        raise CheckError("no GPU's memory rose while the server ran, which proves nothing")
    deadline = time.monotonic() + _SECONDS_TO_GIVE_BACK
    while True:
        used = await subject.offline.used_gpu_mib()
        kept, gpu = max((used[gpu] - idle[gpu], gpu) for gpu in taken)
        if kept <= _SLACK_MIB:
            total = sum(taken.values())
            return passed(f"the GPUs have all {total} MiB back", taken_mib=total)
        if time.monotonic() > deadline:
            raise CheckError(f"GPU {gpu} has {kept} MiB more in use than before the server started")
        await asyncio.sleep(LOOK_EVERY)
