"""Names the folder that an engine's failure may come from. SGLang's own errors do not."""

import contextlib
import os

from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.shm.names import SHM_DIR

_FULL_BELOW_BYTES = 1 << 20


def full_folders(instance: Instance) -> str:
    """Empty, or a clause that says which are full."""
    full = []
    for folder in dict.fromkeys((instance.temp_dir, str(SHM_DIR))):
        with contextlib.suppress(OSError):
            stats = os.statvfs(folder)
            has_no_room = stats.f_blocks and stats.f_bavail * stats.f_frsize < _FULL_BELOW_BYTES
            if has_no_room or (stats.f_files and not stats.f_favail):
                full.append(f"{folder} is full")
    return " and ".join(full)
