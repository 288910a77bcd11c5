"""The engine's processes and its standby's. Each is one process group, led by a request manager."""

import contextlib
import logging
import os
import shutil
import time
from pathlib import Path

from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.link import Link
from smg_grpc_servicer.ipc.reports import Carryover, Failure
from smg_grpc_servicer.shm.names import semaphore_prefix
from smg_grpc_servicer.shm.sweep import instance_files
from smg_grpc_servicer.standby.handover import STANDBY_ARGUMENT
from smg_grpc_servicer.supervisor.engine.series import EngineSeries
from smg_grpc_servicer.supervisor.processes import Process, Processes, is_stopped

logger = logging.getLogger(__name__)

_ROLES = ("manager", "controller", "scheduler")
# Importing takes a core for many seconds, so a standby that keeps dying is replaced ever later.
_FIRST_BACKOFF = 1.0
_LONGEST_BACKOFF = 600.0


class Engines:
    def __init__(self, instance: Instance, processes: Processes) -> None:
        self._instance = instance
        self.series = EngineSeries(instance.engine_metrics_dir)
        self._processes = processes
        self.manager: Process | None = None
        self.carryover = Carryover()
        self._standby: Process | None = None
        # Set once the standby has imported everything, and waits on this link for its turn.
        self._standby_link: Link | None = None
        self._standby_due_at, self._backoff = 0.0, _FIRST_BACKOFF
        self._ended_pids: list[int] = []

    @property
    def standby_state(self) -> str:
        if self._standby is None:
            return "none"
        return "ready" if self._standby_link else "importing"

    @property
    def is_stopped(self) -> bool:
        """No request can stop a process, so none is suspected of the stall that follows."""
        return any(map(is_stopped, self._members()))

    def is_current(self, group: int) -> bool:
        return self.manager is not None and group in (0, self.manager.pid)

    def start(self) -> None:
        """Raises OSError."""
        os.mkdir(self._instance.engine_dir)
        standby, link = self._standby, self._standby_link
        self._standby = self._standby_link = None
        self.manager = standby or self._spawn()
        self.manager.role, self.manager.name = "manager", "request manager"
        if link is not None:
            link.send(self.carryover)

    def on_awaiting_handover(self, link: Link, group: int) -> None:
        if self.is_current(group):
            link.send(self.carryover)
        elif self._standby is not None and group == self._standby.pid:
            self._standby_link, self._backoff = link, _FIRST_BACKOFF
            logger.info("a standby is ready")

    def keep_standby(self) -> None:
        is_wanted = self._instance.settings.standby == "on"
        if is_wanted and self._standby is None and time.monotonic() >= self._standby_due_at:
            try:
                self._standby = self._spawn(STANDBY_ARGUMENT)
                self._standby.role = self._standby.name = "standby"
            except OSError as error:
                self.lose_standby(f"cannot start a standby: {error}")

    def on_others_failure(self, failure: Failure) -> None:
        """An engine that is being ended has nothing more to say."""
        if self._standby is not None and failure.group == self._standby.pid:
            logger.warning("the standby has failed: %s", failure.cause)

    def lose_standby(self, cause: str) -> None:
        logger.warning("%s; trying again in %g s", cause, self._backoff)
        self._standby = self._standby_link = None
        self._standby_due_at = time.monotonic() + self._backoff
        self._backoff = min(self._backoff * 2, _LONGEST_BACKOFF)

    def kill(self) -> int:
        """Returns the group, for `is_gone`."""
        assert self.manager is not None
        manager, self.manager = self.manager, None
        self._processes.kill_with_descendants(manager)
        return manager.pid

    def note_end(self, process: Process) -> None:
        self._ended_pids.append(process.pid)

    def is_gone(self, group: int) -> bool:
        """A process holds its memory and its ports until it has been reaped."""
        self._processes.reap()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, 0)
            return False
        return not self._members()

    def remove_files(self) -> None:
        instance = self._instance
        shutil.rmtree(instance.engine_dir, ignore_errors=True)
        spared = self._standby and semaphore_prefix(instance.id, self._standby.pid)
        for path in instance_files(instance.id):
            if not (spared and spared in path.name):
                path.unlink(missing_ok=True)
        # Counters' files stay, so that their sums do not go back.
        while self._ended_pids:
            pattern = f"gauge_live*_{self._ended_pids.pop()}.db"
            for path in Path(instance.engine_metrics_dir).rglob(pattern):
                path.unlink(missing_ok=True)

    def _members(self) -> list[Process]:
        return [each for each in self._processes.watched.values() if each.role in _ROLES]

    def _spawn(self, *arguments: str) -> Process:
        environment = dict(os.environ)
        if self._instance.settings.enable_metrics:
            environment["PROMETHEUS_MULTIPROC_DIR"] = self.series.folder_of(0)
        return self._processes.spawn("manager", "request manager", environment, *arguments)
