"""RDMA locks the memory that it sends from. Where it may not, NCCL takes TCP and says nothing."""

import logging
import re
import resource
from pathlib import Path

logger = logging.getLogger(__name__)

_ENOUGH_BYTES = 1 << 30
_CAP_IPC_LOCK = 14


def allow_locked_memory(devices: Path = Path("/dev/infiniband")) -> None:
    """Raises the limit as far as it goes, for every process of the server."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    is_low = limit != resource.RLIM_INFINITY and limit < _ENOUGH_BYTES
    if is_low and any(devices.glob("uverbs*")) and not _has_ipc_lock():
        logger.warning(
            "RDMA will fail or fall back to TCP: this process may lock only %g MiB of memory. "
            "Lift the limit (LimitMEMLOCK=infinity for the container runtime, or Docker's "
            "--ulimit memlock=-1), or run as root with the capability IPC_LOCK",
            limit / (1 << 20),
        )


def _has_ipc_lock() -> bool:
    """A container's capabilities are effective only for root."""
    effective = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return bool(effective and int(effective[1], 16) >> _CAP_IPC_LOCK & 1)
