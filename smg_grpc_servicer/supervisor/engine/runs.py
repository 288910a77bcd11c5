"""Takes each run of the engine through its states, by what the engine and the workers report."""

import logging
import time
from collections.abc import Callable

from smg_grpc_servicer.control import steps
from smg_grpc_servicer.control.wanted import Actual, Wanted
from smg_grpc_servicer.errors import one_line
from smg_grpc_servicer.health.engine_run import Incident
from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.health.time_limits import TimeLimits, time_limits, usual_seconds
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.batch_record import BatchRecords
from smg_grpc_servicer.ipc.files import Files
from smg_grpc_servicer.ipc.link import Link
from smg_grpc_servicer.ipc.reports import (
    EngineLoaded,
    EngineReport,
    EngineRestored,
    KeepsRecord,
    Warmed,
)
from smg_grpc_servicer.supervisor.engine.reconciler import Reconciler
from smg_grpc_servicer.supervisor.pool import WorkerPool
from smg_grpc_servicer.weights.digests import Digests

logger = logging.getLogger(__name__)


class Runs:
    def __init__(
        self,
        instance: Instance,
        lifecycle: Lifecycle,
        pool: WorkerPool,
        on_change: Callable[[], None],
        on_failure: Callable[[str], None],
    ) -> None:
        self._instance = instance
        self._lifecycle = lifecycle
        self._pool = pool
        self._on_change = on_change
        self._on_failure = on_failure
        self._digests = Digests()
        self.wanted = Wanted(self._digests.id_of)
        # What the newest engine has begun to load.
        self.reading = Files()
        self.records = BatchRecords()
        # While the current run has a loaded engine: its first word, its link and its reconciler.
        self._current: tuple[EngineLoaded, Link, Reconciler] | None = None

    @property
    def reconciler(self) -> Reconciler | None:
        return self._current[2] if self._current else None

    @property
    def actual(self) -> Actual | None:
        return self.reconciler.actual if self.reconciler else None

    @property
    def manager_link(self) -> Link | None:
        return self._current[1] if self._current else None

    @property
    def limits(self) -> TimeLimits:
        facts = self._current[0].facts if self._current else self._pool.facts
        return time_limits(
            self._instance.settings,
            self._lifecycle,
            is_in_a_pair=facts is not None and facts.disaggregation != "null",
            is_updated=self._is_updated,
        )

    @property
    def usual_seconds(self) -> float:
        return usual_seconds(self._lifecycle, is_updated=self._is_updated)

    @property
    def _is_updated(self) -> bool:
        return bool(self.wanted.weights and self.wanted.weights.update)

    def on_record(self, record: KeepsRecord) -> None:
        try:
            self.records.open(record.path, record.dp_rank)
        except OSError as error:
            logger.warning("a request that ends the engine could not be found: %s", error)

    def on_loaded(self, link: Link, loaded: EngineLoaded) -> None:
        def fail(error: BaseException) -> None:
            self._on_failure(one_line(error))

        lifecycle = self._lifecycle
        if lifecycle.on("loaded", time.monotonic()):
            reconciler = Reconciler(
                lifecycle.run, self.wanted, loaded, self._pool, self._on_change, fail
            )
            self._current, self.reading = (loaded, link, reconciler), loaded.files
            link.send(self.limits)
            reconciler.start(self._instance.manager_socket, self._instance.settings.stall_timeout)

    def on_report(self, report: EngineReport) -> None:
        if actual := self.actual:
            has_emptied = actual.begun and not report.begun
            actual.begun, actual.adapters_in_use = report.begun, report.adapters_in_use
            if has_emptied and self.wanted.orders:
                self._on_change()

    def end(self, incident: Incident) -> bool:
        """False if the run is ending already."""
        if not self._lifecycle.end_run(incident, time.monotonic()):
            return False
        if reconciler := self.reconciler:
            incident.met_an_admin_call = reconciler.is_in_an_admin_call
            reconciler.close(incident.cause)
        self._current = None
        return True

    def advance(self, now: float) -> None:
        steps.close_hopeless(self.wanted, self.actual, now)
        if self._current is not None:
            self._advance_the_run(*self._current, now)
        if not self._instance.settings.is_follower:
            self._digests.want(self._files_to_hash())

    def _advance_the_run(
        self, loaded: EngineLoaded, link: Link, reconciler: Reconciler, now: float
    ) -> None:
        run, pool = self._lifecycle.run, self._pool
        while True:
            reconciler.step()
            event = steps.due_event(
                *(run, self.wanted, reconciler.actual),
                are_warm=pool.all_warm,
                have_tried=not pool.trying,
                have_resumed=not pool.held,
            )
            if event is None:
                return
            self._lifecycle.on(event, now)
            if event == "restored":
                pool.gain_engine(EngineRestored(run.number, loaded.facts, self.limits.warmup))
            elif event == "warmed":
                link.send(Warmed())

    def _files_to_hash(self) -> list[Files]:
        weights, reconciler = self.wanted.weights, self.reconciler
        # After an update, what the command line names is loaded only to be replaced.
        starting = [] if weights and weights.update else [self.reading]
        served = [weights.files] if weights else []
        served += [each.files for each in self.wanted.adapters.values()]
        return [*served, *starting, *(reconciler.files_to_hash if reconciler else ())]
