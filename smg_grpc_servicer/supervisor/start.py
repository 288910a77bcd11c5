"""Claims what a server needs on the machine, runs it, and gives everything back."""

import contextlib
import logging
from pathlib import Path

import uvloop

from smg_grpc_servicer.descriptors import raise_the_limit
from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.patch_table import OPTIONAL
from smg_grpc_servicer.rpc.tls import check_tls_files
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.shm.images import usage
from smg_grpc_servicer.shm.names import SHM_DIR
from smg_grpc_servicer.shm.sweep import sweep
from smg_grpc_servicer.supervisor.locked_memory import allow_locked_memory
from smg_grpc_servicer.supervisor.ports import claim_ports
from smg_grpc_servicer.supervisor.runtime_files import RuntimeFiles
from smg_grpc_servicer.supervisor.supervisor import Supervisor
from smg_grpc_servicer.weights.cache import check_writable, keep_sweeping

logger = logging.getLogger(__name__)

_SMALL_SHM_BYTES = 512 << 20


def run_server(settings: Settings) -> int:
    """Return the exit code, or raise FatalError."""
    raise_the_limit()
    allow_locked_memory()
    check_tls_files(settings)
    for name in settings.disable_patches:
        logger.warning("the patch %s is off: %s", name, OPTIONAL[name].cost)
    if settings.cache_dir is not None:
        check_writable(settings.cache_dir)
        keep_sweeping(settings.cache_dir)
    instance = Instance.new(settings)
    temp_dir = Path(instance.temp_dir)
    with contextlib.ExitStack() as held:
        if claim := claim_ports(settings):
            held.enter_context(claim)
        swept = _prepare_shm(temp_dir)
        files = held.enter_context(contextlib.closing(RuntimeFiles(instance)))

        async def run() -> int:
            return await Supervisor(instance, swept, files).run()

        return uvloop.run(run())


def _prepare_shm(temp_dir: Path) -> int:
    try:
        swept = sweep(temp_dir)
        size, free = usage()
    except OSError as error:
        raise FatalError(f"cannot use {SHM_DIR}: {error.strerror}") from None
    if swept:
        logger.info("removed %d files that dead servers left in %s", swept, SHM_DIR)
    if free < _SMALL_SHM_BYTES:
        logger.warning(
            "%s is small (%d of %d MiB free): images may go inline, and tensor parallelism may "
            "fail. Use Docker's --shm-size, or a memory-backed emptyDir",
            *(SHM_DIR, free >> 20, size >> 20),
        )
    return swept
