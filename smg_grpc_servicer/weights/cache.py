"""The folder that models are downloaded into, which other replicas may share."""

import contextlib
import logging
import os
import tempfile
import threading
import time
from pathlib import Path

from smg_grpc_servicer.errors import FatalError

logger = logging.getLogger(__name__)

# A download under way writes all the time. Locks would not do: some shared file systems fake them.
_GIVEN_UP_AFTER = 15 * 60.0


def check_writable(folder: str) -> None:
    """Raises FatalError. A download or a kernel's compile would fail minutes later."""
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".smg-servicer-"):
            return
    except OSError as error:
        cause = f"cannot write to the cache {folder}: {error.strerror}"
    with contextlib.suppress(OSError):
        found = os.stat(folder)
        cause += (
            f". It belongs to {found.st_uid}:{found.st_gid} with mode {found.st_mode & 0o7777:o}, "
            f"and this process is {os.geteuid()}:{os.getegid()}. Kubernetes does not apply "
            "fsGroup to most shared volumes, so give the folder to this user, on a writable mount"
        )
    raise FatalError(cause)


def sweep_downloads(folder: str) -> None:
    """The hub's library never resumes a download that was killed, nor removes it."""
    from huggingface_hub.constants import HF_HUB_CACHE

    hub, removed = Path(HF_HUB_CACHE), 0
    if not hub.resolve().is_relative_to(Path(folder).resolve()):
        return
    for path in hub.glob("*/blobs/*.incomplete"):
        # Another replica may be sweeping too.
        with contextlib.suppress(OSError):
            found = path.stat()
            if time.time() - found.st_mtime > _GIVEN_UP_AFTER:
                path.unlink()
                removed += found.st_size
    if removed:
        logger.info("removed %d MiB of broken-off downloads from %s", removed >> 20, hub)


def keep_sweeping(folder: str) -> None:
    """Those of this container's last life are still too new at its start."""

    def sweep_for_ever() -> None:
        while True:
            with contextlib.suppress(OSError):
                sweep_downloads(folder)
            time.sleep(_GIVEN_UP_AFTER)

    threading.Thread(target=sweep_for_ever, daemon=True).start()
