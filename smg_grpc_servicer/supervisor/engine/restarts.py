"""Replaces an engine whose run has ended, for as long as that is allowed."""

import logging
import time
from collections.abc import Awaitable, Callable
from typing import get_args

from smg_grpc_servicer.errors import one_line, quoted
from smg_grpc_servicer.health.engine_run import EngineRun, Incident, Kind
from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.health.server import Judgement
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.batch_record import read_batches
from smg_grpc_servicer.ipc.reports import Blame, Bulletin, EngineLost, Release
from smg_grpc_servicer.proto.status_pb2 import RecoveryStatus
from smg_grpc_servicer.recovery import policy
from smg_grpc_servicer.supervisor.engine.engines import Engines
from smg_grpc_servicer.supervisor.history import History
from smg_grpc_servicer.supervisor.pool import WorkerPool
from smg_grpc_servicer.tasks import Scope
from smg_grpc_servicer.waiting import wait_for

logger = logging.getLogger(__name__)


class Restarts:
    def __init__(
        self,
        instance: Instance,
        engines: Engines,
        pool: WorkerPool,
        lifecycle: Lifecycle,
        history: History,
        fail: Callable[[str], None],
    ) -> None:
        self._history = history
        self._instance = instance
        self._settings = instance.settings
        self._engines = engines
        self._pool = pool
        self._lifecycle = lifecycle
        self._fail = fail
        self._scope = Scope(lambda error: fail(f"the restart failed: {one_line(error)}"))
        self._budget = policy.RestartBudget(self._settings.restarts_allowed(nodes=1))
        self._quarantine = policy.Quarantine()
        self._created_at = time.monotonic()
        self._first_start: float | None = None
        self._last_to_serve: EngineRun | None = None
        self._last_cause = ""
        self.counts = dict.fromkeys(get_args(Kind), 0)
        self.quarantined = 0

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
        self._scope.start(self._replace(incident, last_look, is_hopeless))

    def explain(self, cause: str) -> None:
        """A process's own word on its end is better than its exit code."""
        incident = self._lifecycle.run.incident
        if incident and incident.how == "crashed" and not incident.is_explained:
            incident.cause, incident.is_explained = cause, True

    def stop(self) -> None:
        self._scope.close()

    def on_blame(self, blame: Blame) -> None:
        self._quarantine.add(blame.fingerprint, time.monotonic())
        self.quarantined += 1
        self._history.add(
            "quarantine", f"request {quoted(blame.caller_id[:200])}", "it ends the engine"
        )
        logger.error(
            "request %s ended the engine while it ran alone; the same request is refused for %g s",
            *(quoted(blame.caller_id), policy.QUARANTINE_SECONDS),
        )

    def step(self, now: float) -> None:
        lifecycle, run = self._lifecycle, self._lifecycle.run
        if run.state == "serving" and run is not self._last_to_serve:
            self._last_to_serve = run
            self._first_start = self._first_start or now - self._created_at
            if run.follows:
                logger.info("the engine is back after %.1f s", now - run.follows.at)
        if lifecycle.phase == "serving" and self._allowed:
            self._engines.keep_standby()
        limit = policy.time_for_a_restart(self._settings.restart_timeout, self._first_start or 0)
        outage = run.outage
        if outage and now - outage.at > limit and not (run.is_warm or lifecycle.failure):
            self._fail(
                f"{outage.cause}; the restart overran the --restart-timeout of {limit:.0f} s"
            )

    def add_orders(self, bulletin: Bulletin, judgement: Judgement) -> None:
        run, trouble = self._lifecycle.run, judgement.engine_trouble
        bulletin.quarantined = self._quarantine.current(bulletin.sent_at)
        bulletin.is_recovering = run.outage is not None
        if run.state == "trials":
            bulletin.trying = next(iter(self._pool.trying), None)
        bulletin.resumes = run.is_warm and bulletin.trying is None
        on_stall = self._settings.release_on_stall == "on"
        if trouble and (which := policy.release_at(trouble.state, on_stall=on_stall)):
            bulletin.release = Release(trouble.description, only_unsent=which == "unsent")
            if which == "unsent" and self._allowed and not self._engines.is_stopped:
                stalled = [rank.dp_rank for rank in judgement.ranks if rank.state == "stalled"]
                bulletin.release.spared = read_batches(self._instance.engine_dir, stalled)

    def describe(self, status: RecoveryStatus, now: float) -> None:
        status.restarts = sum(self.counts.values())
        status.restarts_allowed = self._allowed
        status.restarts_left = min(self._budget.left(now), self._allowed)
        status.last_cause = self._last_cause
        status.standby = self._engines.standby_state
        status.requests_held = self._pool.held
        status.requests_quarantined = len(self._quarantine.current(now))

    async def _replace(
        self, incident: Incident, last_look: Callable[[], Awaitable[None]], is_hopeless: bool
    ) -> None:
        await last_look()
        group = self._engines.kill()
        batch = read_batches(self._instance.engine_dir)
        self._pool.lose_engine(EngineLost(incident.cause, batch, incident.how))
        if is_hopeless:
            self._fail(f"the restart failed: {incident.cause}")
            return
        if incident.spends_a_restart and not self._budget.spend(time.monotonic()):
            allowed = self._allowed
            self._fail(f"{incident.cause}; the {allowed} --engine-restarts of an hour are used up")
            return
        self.counts[incident.kind] += 1
        self._last_cause = incident.cause
        self._history.add("restart", f"engine restart ({incident.kind})", incident.cause)
        logger.warning("restarting the engine: %s", incident.cause)
        await wait_for(lambda: self._engines.is_gone(group))
        self._lifecycle.on("gone", time.monotonic())
        self._engines.remove_files(self._lifecycle.run.number)
        self._lifecycle.begin_run(self._engines.start(is_restart=True))
