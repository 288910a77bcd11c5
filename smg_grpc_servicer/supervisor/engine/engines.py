"""The engine's processes and its standby's. Each is one process group, led by a request manager."""

import contextlib
import itertools
import logging
import os
import shutil
import time
from dataclasses import dataclass

from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.link import Link
from smg_grpc_servicer.ipc.reports import EngineFailure, Handover
from smg_grpc_servicer.shm.names import semaphore_prefix
from smg_grpc_servicer.shm.sweep import instance_files
from smg_grpc_servicer.standby.handover import RUN_VARIABLE, STANDBY_ARGUMENT
from smg_grpc_servicer.supervisor.engine.series import EngineSeries
from smg_grpc_servicer.supervisor.processes import Process, Processes, is_stopped

logger = logging.getLogger(__name__)

_ROLES = ("manager", "controller", "scheduler")
# Importing takes a core for many seconds, so a standby that keeps dying is replaced ever later.
_FIRST_BACKOFF = 1.0
_LONGEST_BACKOFF = 600.0


@dataclass
class _Group:
    # The number of the run that it is, or will be.
    run: int
    leader: Process
    # Set once it has imported everything, and waits on this link.
    link: Link | None = None
    # Set once no other engine exists.
    handover: Handover | None = None

    def hand_over_if_due(self) -> None:
        if self.link and self.handover:
            self.link.send(self.handover)


class Engines:
    def __init__(self, instance: Instance, processes: Processes) -> None:
        self._instance = instance
        self._processes = processes
        self._numbers = itertools.count()
        self._current: _Group | None = None
        self._standby: _Group | None = None
        self._standby_due_at, self._backoff = 0.0, _FIRST_BACKOFF
        self.series = EngineSeries(instance.engine_metrics_dir)

    @property
    def has_started(self) -> bool:
        return self._current is not None

    @property
    def standby_state(self) -> str:
        if self._standby is None:
            return "none"
        return "ready" if self._standby.link else "importing"

    @property
    def is_stopped(self) -> bool:
        """No request can stop a process, so none is suspected of the stall that follows."""
        return any(map(is_stopped, self._members()))

    def start(self, *, is_restart: bool) -> int:
        """Returns the number of its run. Raises OSError."""
        os.mkdir(self._instance.engine_dir)
        group = self._current = self._standby or self._spawn()
        self._standby = None
        group.leader.role, group.leader.name = "manager", "request manager"
        group.handover = Handover(is_restart)
        group.hand_over_if_due()
        return group.run

    def on_awaiting_handover(self, link: Link, run: int) -> None:
        for group in (self._current, self._standby):
            if group is not None and group.run == run:
                group.link = link
                group.hand_over_if_due()
        if self._standby is not None and self._standby.run == run:
            self._backoff = _FIRST_BACKOFF
            logger.info("a standby is ready")

    def keep_standby(self) -> None:
        is_wanted = self._instance.settings.standby == "on"
        if is_wanted and self._standby is None and time.monotonic() >= self._standby_due_at:
            try:
                self._standby = self._spawn(STANDBY_ARGUMENT)
                self._standby.leader.role = self._standby.leader.name = "standby"
            except OSError as error:
                self.lose_standby(f"cannot start a standby: {error}")

    def on_others_failure(self, failure: EngineFailure) -> None:
        """An earlier run has nothing more to say."""
        if self._standby is not None and failure.run == self._standby.run:
            logger.warning("the standby has failed: %s", failure.cause)

    def lose_standby(self, cause: str) -> None:
        logger.warning("%s; trying again in %g s", cause, self._backoff)
        if self._standby is not None:
            self.series.retire(self._standby.run)
        self._standby, self._standby_due_at = None, time.monotonic() + self._backoff
        self._backoff = min(self._backoff * 2, _LONGEST_BACKOFF)

    def kill(self) -> int:
        """Returns the process group, for `is_gone`."""
        assert self._current is not None
        self._processes.kill_with_descendants(self._current.leader)
        return self._current.leader.pid

    def is_gone(self, group: int) -> bool:
        """A process keeps its memory and its ports until it has been reaped."""
        self._processes.reap()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, 0)
            return False
        return not self._members()

    def remove_files(self, run: int) -> None:
        instance = self._instance
        shutil.rmtree(instance.engine_dir, ignore_errors=True)
        spared = self._standby and semaphore_prefix(instance.id, self._standby.leader.pid)
        for path in instance_files(instance.id):
            if not (spared and spared in path.name):
                path.unlink(missing_ok=True)
        self.series.retire(run)

    def _members(self) -> list[Process]:
        return [each for each in self._processes.watched.values() if each.role in _ROLES]

    def _spawn(self, *arguments: str) -> _Group:
        run = next(self._numbers)
        environment = {**os.environ, RUN_VARIABLE: str(run)}
        if self._instance.settings.enable_metrics:
            environment["PROMETHEUS_MULTIPROC_DIR"] = self.series.folder_of(run)
        leader = self._processes.spawn("manager", "request manager", environment, *arguments)
        return _Group(run, leader)
