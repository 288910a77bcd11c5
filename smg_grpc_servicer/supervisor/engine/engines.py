"""The engine's processes, its standby's and the weight cache's. Each is one process group."""

import contextlib
import itertools
import logging
import os
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path

from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.files import Files
from smg_grpc_servicer.ipc.link import Link
from smg_grpc_servicer.ipc.reports import EngineFailure, Handover
from smg_grpc_servicer.shm.names import semaphore_prefix
from smg_grpc_servicer.shm.sweep import instance_files
from smg_grpc_servicer.standby.handover import (
    RUN_VARIABLE,
    STANDBY_ARGUMENT,
    WEIGHT_CACHE_ARGUMENT,
    WEIGHT_CACHE_RUN,
)
from smg_grpc_servicer.supervisor.engine.series import EngineSeries
from smg_grpc_servicer.supervisor.processes import Process, Processes, is_stopped

logger = logging.getLogger(__name__)

_ROLES = ("manager", "controller", "scheduler")
# Importing takes a core for many seconds, so a standby that keeps dying is replaced ever later.
_FIRST_BACKOFF = 1.0
_LONGEST_BACKOFF = 600.0
_LEAST_SILENCE = 2.0
# A standby imports beside an engine at work, and waits for its spares.
_SLOWER_IMPORTS = 4


@dataclass
class _Group:
    # The number of the run that it is, or will be.
    run: int
    leader: Process
    # Until it has taken over, a standby has to show that it runs.
    is_watched: bool
    started_at: float = field(default_factory=time.monotonic)
    # Set once it has imported everything, and waits on this link.
    link: Link | None = None
    # Set once no other engine exists.
    is_restart: bool | None = None
    is_told: bool = False
    # In our own ticks, so that a pause of ours is not held against it.
    silence: float = 0.0


class Engines:
    def __init__(self, instance: Instance, processes: Processes) -> None:
        self._instance = instance
        self._settings = instance.settings
        self._processes = processes
        self._numbers = itertools.count()
        self._current: _Group | None = None
        self._standby: _Group | None = None
        self._standby_due_at, self._backoff = 0.0, _FIRST_BACKOFF
        self._first_import: float | None = None
        self._weight_cache: Process | None = None
        self._cached: Files | None = None
        self.series = EngineSeries(instance.engine_metrics_dir)

    @property
    def has_started(self) -> bool:
        return self._current is not None

    @property
    def started_at(self) -> float:
        return self._current.started_at if self._current else 0.0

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
        os.makedirs(self._instance.engine_dir, exist_ok=True)
        if self._settings.weight_cache_mode == "daemon" and self._weight_cache is None:
            environment = {**os.environ, RUN_VARIABLE: str(WEIGHT_CACHE_RUN)}
            cache = self._processes.spawn("manager", "", environment, WEIGHT_CACHE_ARGUMENT)
            cache.role, cache.name = "weight-cache", "the weight cache daemon"
            self._weight_cache = cache
        group = self._current = self._standby or self._spawn(next(self._numbers))
        self._standby, group.is_restart = None, is_restart
        group.leader.role, group.leader.name = "manager", "request manager"
        self._hand_over_if_due()
        return group.run

    def on_awaiting_handover(self, link: Link, pid: int) -> None:
        for group in (self._current, self._standby):
            if group is not None and group.leader.pid == pid:
                if group is self._standby and group.link is None:
                    self._backoff = _FIRST_BACKOFF
                    logger.info("a standby is ready")
                self._first_import = self._first_import or time.monotonic() - group.started_at
                group.link, group.silence = link, 0.0
        self._hand_over_if_due()

    def on_took_over(self) -> None:
        if self._current is not None:
            self._current.is_watched = False

    def on_weights_cached(self, files: Files) -> None:
        logger.info("the weight cache daemon is ready")
        self._cached = files
        self._hand_over_if_due()

    def lose_weight_cache(self) -> bool:
        """Whether it had got as far as to hold the weights."""
        had_loaded = self._cached is not None
        if self._weight_cache is not None:
            self._dismiss(self._weight_cache)
        self._weight_cache = self._cached = None
        return had_loaded

    def tick(self) -> None:
        """Replaces a standby that does not answer. Raises OSError."""
        if self._standby and (complaint := self._complaint(self._standby)):
            self._dismiss(self._standby.leader)
            self.lose_standby(f"the standby {complaint}")
        if (group := self._current) and group.is_watched and (complaint := self._complaint(group)):
            logger.warning("the standby %s, so the engine starts afresh", complaint)
            self._dismiss(group.leader)
            self.series.retire(group.run)
            self._current = self._spawn(group.run)
            self._current.is_restart = group.is_restart

    def keep_standby(self) -> None:
        is_wanted = self._settings.standby == "on"
        if is_wanted and self._standby is None and time.monotonic() >= self._standby_due_at:
            try:
                self._standby = self._spawn(next(self._numbers), STANDBY_ARGUMENT)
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
        self._current.is_watched = False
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
        # The folder stays, since a full disk may have no room for another.
        for path in Path(instance.engine_dir).glob("*"):
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(True)
        staying = (self._standby and self._standby.leader, self._weight_cache)
        spared = [semaphore_prefix(instance.id, each.pid) for each in staying if each]
        for path in instance_files(instance.id):
            if not any(prefix in path.name for prefix in spared):
                path.unlink(missing_ok=True)
        self.series.retire(run)

    def _hand_over_if_due(self) -> None:
        group, has_weights = self._current, self._weight_cache is None or self._cached is not None
        if group and group.link and group.is_restart is not None and has_weights:
            if not group.is_told:
                group.link.send(Handover(group.is_restart, self._cached))
            group.is_told = True

    def _complaint(self, group: _Group) -> str:
        """Call it once in each tick."""
        settings = self._settings
        if group.link is not None or is_stopped(group.leader):
            group.silence += settings.tick
        if group.silence >= max(settings.stall_timeout, _LEAST_SILENCE):
            return f"has not answered for {group.silence:.0f} s"
        age, usual = time.monotonic() - group.started_at, self._first_import or 0.0
        if group.link is None and age > max(
            settings.least_restart_timeout, _SLOWER_IMPORTS * usual
        ):
            return f"has not finished its imports in {age:.0f} s"
        return ""

    def _dismiss(self, leader: Process) -> None:
        """Its end then means nothing."""
        leader.role = "dismissed"
        self._processes.kill_with_descendants(leader)

    def _members(self) -> list[Process]:
        return [each for each in self._processes.watched.values() if each.role in _ROLES]

    def _spawn(self, run: int, *arguments: str) -> _Group:
        environment = {**os.environ, RUN_VARIABLE: str(run)}
        if self._settings.enable_metrics:
            environment["PROMETHEUS_MULTIPROC_DIR"] = self.series.folder_of(run)
        leader = self._processes.spawn("manager", "request manager", environment, *arguments)
        return _Group(run, leader, is_watched=bool(arguments))
