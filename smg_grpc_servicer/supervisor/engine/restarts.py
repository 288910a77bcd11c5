"""The supervisor's part in a recovery: from an engine's failure to the next one's first token."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, get_args

from smg_grpc_servicer.errors import quoted
from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.health.server import Judgement
from smg_grpc_servicer.health.verdicts import restarting
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.batch_record import read_batches
from smg_grpc_servicer.ipc.reports import Blame, Bulletin, EngineLost, Release
from smg_grpc_servicer.proto.status_pb2 import RecoveryStatus
from smg_grpc_servicer.recovery import policy
from smg_grpc_servicer.supervisor.engine.engines import Engines
from smg_grpc_servicer.supervisor.history import History
from smg_grpc_servicer.supervisor.pool import WorkerPool
from smg_grpc_servicer.waiting import wait_for

logger = logging.getLogger(__name__)

Kind = Literal["crash", "hang", "operator"]


@dataclass
class Incident:
    kind: Kind
    cause: str
    # By a signal from outside: killed, or stopped.
    was_signalled: bool = False
    # In the words of the process that failed.
    is_explained: bool = False

    @property
    def how(self) -> Literal["crashed", "killed", "asked"]:
        if self.kind == "operator":
            return "asked"
        return "killed" if self.was_signalled else "crashed"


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
        self._budget = policy.RestartBudget(self._settings.restarts_allowed(nodes=1))
        self._quarantine = policy.Quarantine()
        self._created_at = time.monotonic()
        self._first_start: float | None = None
        # Set from a failure until the old engine is gone and a new one has been started.
        self._incident: Incident | None = None
        self._replacing: asyncio.Task[None] | None = None
        self._began_at = 0.0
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
        is_on = self._allowed or lifecycle.outage
        return bool(is_on and lifecycle.has_served and not lifecycle.failure)

    def begin(self, incident: Incident, last_look: Callable[[], Awaitable[None]]) -> None:
        """`last_look` runs before the engine is killed. Its further failures count as this one."""
        if self._incident is not None:
            return
        # An engine that fails by itself while loading would do so each time.
        is_hopeless = not (self._pool.engine_is_loaded or incident.was_signalled)
        self._incident, self._began_at = incident, time.monotonic()
        self._lifecycle.lose_engine(incident.cause, self._began_at)
        self._replacing = asyncio.create_task(self._replace(incident, last_look, is_hopeless))

    def explain(self, cause: str) -> None:
        """A process's own word on its end is better than its exit code."""
        incident = self._incident
        if incident and incident.how == "crashed" and not incident.is_explained:
            incident.cause = self._lifecycle.outage = cause
            incident.is_explained = True

    def stop(self) -> None:
        if self._replacing is not None:
            self._replacing.cancel()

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

    def step(self, now: float) -> bool:
        """True at the moment when a new engine is warm."""
        lifecycle, pool = self._lifecycle, self._pool
        if lifecycle.has_served and self._first_start is None:
            self._first_start = now - self._created_at
        if not lifecycle.outage or lifecycle.failure:
            if lifecycle.phase == "serving" and self._allowed:
                self._engines.keep_standby()
            return False
        if lifecycle.engine_is_warm:
            if not pool.held and not self._whose_turn():
                lifecycle.end_outage(now)
                logger.info("the engine is back after %.1f s", now - self._began_at)
            return False
        limit = policy.time_for_a_restart(self._settings.restart_timeout, self._first_start or 0)
        if self._incident is None and pool.engine_is_loaded and pool.all_warm:
            lifecycle.engine_is_warm = True
        elif now - self._began_at > limit:
            self._fail(
                f"{lifecycle.outage}; the restart overran the --restart-timeout of {limit:.0f} s"
            )
        return lifecycle.engine_is_warm

    def add_orders(self, bulletin: Bulletin, judgement: Judgement) -> None:
        lifecycle, trouble = self._lifecycle, judgement.engine_trouble
        bulletin.quarantined = self._quarantine.current(bulletin.sent_at)
        if lifecycle.outage:
            bulletin.is_recovering = True
            bulletin.refusal = bulletin.refusal or restarting(lifecycle.outage)
            turn = self._whose_turn()
            bulletin.trying = turn[0] if turn and lifecycle.engine_is_warm else None
        bulletin.resumes = lifecycle.engine_is_warm and bulletin.trying is None
        on_stall = self._settings.release_on_stall == "on"
        if trouble and (which := policy.release_at(trouble.state, on_stall=on_stall)):
            bulletin.refusal = bulletin.refusal or trouble.description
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

    def _whose_turn(self) -> list[int]:
        """Workers try their suspects one after the other, so that each runs alone."""
        return [slot.number for slot in self._pool.slots if slot.untried]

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
        if incident.kind != "operator" and not self._budget.spend(time.monotonic()):
            allowed = self._allowed
            self._fail(f"{incident.cause}; the {allowed} --engine-restarts of an hour are used up")
            return
        self.counts[incident.kind] += 1
        self._last_cause = incident.cause
        self._history.add("restart", f"engine restart ({incident.kind})", incident.cause)
        logger.warning("restarting the engine: %s", incident.cause)
        await wait_for(lambda: self._engines.is_gone(group))
        try:
            self._engines.remove_files()
            self._engines.start()
        except OSError as error:
            self._fail(f"the restart failed: {error}")
        self._incident = None
