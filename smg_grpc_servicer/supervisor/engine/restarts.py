"""Replaces an engine whose run has ended, for as long as that is allowed."""

import logging
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import get_args

from smg_grpc_servicer.errors import one_line, quoted
from smg_grpc_servicer.health.engine_run import EngineRun, Incident, Kind
from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.health.server import Judgement
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.reports import (
    BlankFailed,
    Bulletin,
    Conviction,
    EngineLost,
    Finding,
    Release,
)
from smg_grpc_servicer.ipc.work import REPLAY_PREFIX, WARMUP_PREFIX
from smg_grpc_servicer.logs.requests import routers_id
from smg_grpc_servicer.proto.status_pb2 import RecoveryStatus
from smg_grpc_servicer.recovery import policy
from smg_grpc_servicer.supervisor.engine.engines import Engines
from smg_grpc_servicer.supervisor.engine.runs import Runs
from smg_grpc_servicer.supervisor.full_folders import full_folders
from smg_grpc_servicer.supervisor.history import History
from smg_grpc_servicer.supervisor.pool import WorkerPool
from smg_grpc_servicer.supervisor.shutdown import Shutdown
from smg_grpc_servicer.tasks import Scope
from smg_grpc_servicer.waiting import wait_for

logger = logging.getLogger(__name__)

_EXPLAINED_RUNS_KEPT = 64


class Restarts:
    def __init__(
        self,
        instance: Instance,
        engines: Engines,
        pool: WorkerPool,
        lifecycle: Lifecycle,
        runs: Runs,
        history: History,
        shutdown: Shutdown,
    ) -> None:
        self._history = history
        self._instance = instance
        self._settings = instance.settings
        self._engines = engines
        self._pool = pool
        self._lifecycle = lifecycle
        self._runs = runs
        self._shutdown = shutdown
        self._scope = Scope(lambda error: shutdown.fail(f"the restart failed: {one_line(error)}"))
        self._budget = policy.RestartBudget(self._settings.restarts_allowed(nodes=1))
        self._quarantine = policy.Quarantine()
        self._last_to_serve: EngineRun | None = None
        self._last_cause = ""
        # What a worker's trials have made of the run that is ending.
        self._finding: Finding | None = None
        self._explained_runs: deque[int] = deque(maxlen=_EXPLAINED_RUNS_KEPT)
        self.counts = dict.fromkeys(get_args(Kind), 0)
        self.quarantined = self.given_back = 0

    @property
    def _allowed(self) -> int:
        """By default none, until an engine has loaded and is known to be on one node."""
        facts, settings = self._pool.facts, self._settings
        return settings.restarts_allowed(facts.nodes) if facts else settings.engine_restarts or 0

    @property
    def takes_failures(self) -> bool:
        lifecycle = self._lifecycle
        is_on = self._allowed or lifecycle.run.outage
        return bool(is_on and lifecycle.has_served and not lifecycle.failure)

    def replace(
        self, incident: Incident, last_look: Callable[[], Awaitable[None]], *, had_loaded: bool
    ) -> None:
        """`last_look` runs before the engine is killed."""
        # An engine that fails by itself while loading would do so each time.
        is_hopeless = not (had_loaded or incident.was_signalled)
        is_hopeless |= incident.met_a_full_folder and self._last_to_serve is not self._lifecycle.run
        self._scope.start(self._replace(incident, last_look, is_hopeless))

    def explain(self, cause: str) -> None:
        """A process's own word on its end is better than its exit code."""
        incident = self._lifecycle.run.incident
        if incident and incident.how == "crashed" and not incident.has_own_words:
            incident.cause, incident.has_own_words = cause, True

    def stop(self) -> None:
        self._scope.close()

    def on_finding(self, finding: Finding) -> None:
        self._finding = finding
        if isinstance(finding, Conviction):
            self._quarantine.add(finding.fingerprint, time.monotonic())
            self._budget.excuse(finding.runs)
            self._explained_runs.extend(finding.runs)
            self.quarantined += 1
            request = f"request {quoted(routers_id(finding.caller_id)[:200])}"
            self._history.add("quarantine", request, "it ends the engine")
            logger.error(
                "request %s ended the engine while it ran alone; the same request is refused for "
                "%g s",
                *(quoted(routers_id(finding.caller_id)), policy.QUARANTINE_SECONDS),
            )

    def step(self, now: float) -> None:
        lifecycle, run = self._lifecycle, self._lifecycle.run
        if run.state == "serving" and run is not self._last_to_serve:
            self._last_to_serve = run
            self.given_back += self._budget.give_back()
            if run.follows:
                logger.info("the engine is back after %.1f s", now - run.follows.at)
        if lifecycle.phase == "serving" and self._allowed:
            self._engines.keep_standby()
        if (outage := run.outage) and not (run.is_warm or lifecycle.failure):
            began, limit = outage.at, self._runs.limits.restart
            if self._settings.restart_timeout is None:
                # A fresh start in place of a standby that did not answer needs all of it.
                began = max(began, self._engines.started_at)
            if now - began > limit:
                overran = f"the restart overran the --restart-timeout of {limit:.0f} s"
                self._shutdown.fail(f"{outage.cause}; {overran}, while {run.state}")

    def add_orders(self, bulletin: Bulletin, judgement: Judgement) -> None:
        run, trouble = self._lifecycle.run, judgement.engine_trouble
        bulletin.quarantined = self._quarantine.current(bulletin.sent_at)
        bulletin.is_recovering = run.outage is not None
        if run.state == "trials":
            bulletin.trying = next(iter(self._pool.trying), None)
        bulletin.resumes = run.is_past_trials
        on_stall = self._settings.release_on_stall == "on"
        if trouble and (which := policy.release_at(trouble.state, on_stall=on_stall)):
            bulletin.release = Release(trouble.description, only_unsent=which == "unsent")
            if which == "unsent" and self._allowed and not self._engines.is_stopped:
                stalled = [rank.dp_rank for rank in judgement.ranks if rank.state == "stalled"]
                bulletin.release.spared = list(self._runs.records.read(stalled))

    def describe(self, status: RecoveryStatus, now: float) -> None:
        status.restarts = sum(self.counts.values())
        status.restarts_allowed = self._allowed
        status.restarts_left = min(self._budget.left(now), self._allowed)
        status.last_cause = self._last_cause
        status.standby = self._engines.standby_state
        status.requests_held = self._pool.held + self._pool.queued
        status.requests_quarantined = len(self._quarantine.current(now))
        if self._lifecycle.run.outage:
            status.step = self._lifecycle.run.state
            status.step_seconds = now - self._lifecycle.step_since
            status.step_usual_seconds = self._runs.usual_seconds
            status.suspects_untried = sum(slot.untried for slot in self._pool.slots)

    async def _replace(
        self, incident: Incident, last_look: Callable[[], Awaitable[None]], is_hopeless: bool
    ) -> None:
        await last_look()
        run, group = self._lifecycle.run.number, self._engines.kill()
        batch, explained = self._runs.records.read(), list(self._explained_runs)
        await self._tell_workers(EngineLost(run, incident.cause, batch, incident.how, explained))
        if is_hopeless:
            self._shutdown.fail(f"the restart failed: {incident.cause}")
            return
        if not self._spend(run, incident):
            return
        self.counts[incident.kind] += 1
        self._last_cause = incident.cause
        self._history.add("restart", f"engine restart ({incident.kind})", incident.cause)
        logger.warning("restarting the engine: %s", incident.cause)
        await wait_for(lambda: self._engines.is_gone(group))
        # A cleaner may just have removed it, with the whole folder.
        await wait_for(lambda: os.path.exists(self._instance.supervisor_socket))
        self._lifecycle.on("gone", time.monotonic())
        self._runs.records.close()
        self._engines.remove_files(run)
        self._lifecycle.begin_run(self._engines.start(is_restart=True))

    async def _tell_workers(self, loss: EngineLost) -> None:
        self._finding = None
        self._pool.lose_engine(loss)
        if any(rid.startswith((REPLAY_PREFIX, WARMUP_PREFIX)) for rid in loss.batch):
            await wait_for(lambda: self._pool.have_judged(loss.run), self._settings.stall_timeout)

    def _spend(self, run: int, incident: Incident) -> bool:
        """False if the server ends instead."""
        finding, now = self._finding, time.monotonic()
        if isinstance(finding, BlankFailed):
            size = f"{finding.tokens} tokens" + f", {finding.samples} samples" * (
                finding.samples > 1
            )
            reason = f"it also fails on a request of our own ({size})"
        elif not incident.spends_a_restart:
            return True
        elif finding or self._budget.can_spend(now):
            self._budget.spend(run, now)
            return True
        else:
            reason = f"the {self._allowed} --engine-restarts of an hour are used up"
        if full_folders(self._instance):
            self._shutdown.fail(f"{incident.cause}; {reason}")
        else:
            self._shutdown.blame_the_machine(f"{incident.cause}; {reason}")
        return False
