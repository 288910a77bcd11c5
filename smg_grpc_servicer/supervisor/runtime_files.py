"""The files without which no worker can start, kept usable whatever a cleaner removes."""

import logging
import os
from pathlib import Path

from smg_grpc_servicer.errors import FatalError, one_line
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.shm import args_segment
from smg_grpc_servicer.shm.names import SHM_DIR, args_segment_name, owner_key, warmup_lock_name
from smg_grpc_servicer.shm.sweep import remove_instance

logger = logging.getLogger(__name__)


class RuntimeFiles:
    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._segment_path = SHM_DIR / args_segment_name(os.getpid())
        self._segment = args_segment.publish(instance, os.getpid())
        self._complaint = ""
        self._warmup_lock: int | None = None
        try:
            self._make_directory()
        except FatalError:
            self.close()
            raise

    def restore(self) -> None:
        """Put back what a cleaner of old files has removed."""
        try:
            if not self._segment_path.exists():
                earlier = self._segment
                self._segment = args_segment.publish(self._instance, os.getpid())
                earlier.close()
                logger.warning("%s had been removed, and is back", self._segment_path)
            if not os.path.exists(self._instance.runtime_dir):
                self._make_directory()
                logger.warning("%s had been removed, and is back", self._instance.runtime_dir)
        except (FatalError, OSError) as error:
            self._complain("no worker can be replaced", error)

    def warmup_lock(self) -> str:
        """A path through our own descriptor, which leads to the same file after its deletion."""
        if self._warmup_lock is None:
            path = os.path.join(self._instance.temp_dir, warmup_lock_name(owner_key(os.getpid())))
            try:
                self._warmup_lock = os.open(path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600)
            except OSError as error:
                self._complain("no worker can warm up", error)
                return path
        return f"{os.path.realpath('/proc/self')}/fd/{self._warmup_lock}"

    def close(self) -> None:
        with self._segment:
            remove_instance(self._segment_path, self._instance.id, Path(self._instance.temp_dir))

    def _complain(self, consequence: str, error: Exception) -> None:
        if self._complaint != (complaint := one_line(error)):
            logger.error("%s: %s", consequence, complaint)
            self._complaint = complaint

    def _make_directory(self) -> None:
        try:
            os.makedirs(self._instance.runtime_dir, 0o700)
        except OSError as error:
            raise FatalError(
                f"cannot make {self._instance.runtime_dir}: {error.strerror}"
            ) from None
