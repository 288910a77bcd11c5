"""The workers: which exist, how warm they are, and replacing those that die."""

import itertools
import logging
import os
import time
from dataclasses import dataclass, field

from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.health.server import worker_answers, worker_is_lost
from smg_grpc_servicer.health.verdicts import Timeouts
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.link import Link
from smg_grpc_servicer.ipc.reports import (
    AbortInWorkers,
    Bulletin,
    EngineLost,
    EngineRestored,
    Hello,
    Stop,
    Warmup,
    Welcome,
    WorkerReport,
)
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.supervisor.accounts import Accounts
from smg_grpc_servicer.supervisor.processes import Process, Processes

logger = logging.getLogger(__name__)

_FIRST_BACKOFF = 0.25
_LONGEST_BACKOFF = 15.0
# A worker that has lasted this long was not part of a crash loop.
_STABLE_AFTER = 60.0


@dataclass(eq=False)
class Slot:
    number: int
    is_attached: bool = False
    process: Process | None = None
    link: Link | None = None
    # When its process started, or is to start.
    started_at: float = 0.0
    backoff: float = _FIRST_BACKOFF
    warmup: Warmup = field(default_factory=Warmup)
    listening: bool = False
    bulletin_at: float = 0.0
    in_flight: int = 0
    prefill_pending_tokens: int = 0
    has_streams: bool = False
    held: int = 0
    untried: int = 0
    queued: int = 0
    queued_samples: int = 0
    lost_run: int | None = None
    unfinished: int = 0
    oldest_at: float | None = None
    dropped_log_lines: int = 0
    failure: str = ""
    # Counted in our own ticks, so that a pause of ours is not held against the worker.
    silence: float = 0.0

    @property
    def standing(self) -> tuple[object, ...]:
        warmup = self.warmup
        return self.listening, warmup.state, warmup.steps_done, not self.held, not self.untried


class WorkerPool:
    def __init__(self, settings: Settings, processes: Processes) -> None:
        self._settings = settings
        self._timeouts = Timeouts(settings.stall_timeout, settings.hang_timeout)
        self._processes = processes
        # The run that the workers have been given.
        self._restored: EngineRestored | None = None
        self._serials = itertools.cycle(range(1 << 16))
        self._replacing = True
        self.slots = [] if settings.is_follower else [Slot(n) for n in range(settings.workers)]
        self.accounts = Accounts(settings)
        self.restarts = 0
        self.dropped_log_lines = 0
        # By worker link, so that a worker's last word counts after its end.
        self.lost: dict[Link, int] = {}
        # Of the newest engine that has loaded.
        self.facts: EngineFacts | None = None

    @property
    def in_flight(self) -> int:
        return sum(slot.in_flight for slot in self.slots)

    @property
    def lost_requests(self) -> int:
        return sum(self.lost.values())

    @property
    def held(self) -> int:
        return sum(slot.held for slot in self.slots)

    @property
    def queued(self) -> int:
        return sum(slot.queued for slot in self.slots)

    @property
    def trying(self) -> list[int]:
        """The workers with suspects. They try them one after the other, so that each runs alone."""
        return [slot.number for slot in self.slots if slot.untried]

    @property
    def all_listening(self) -> bool:
        return all(slot.listening for slot in self.slots if not slot.is_attached)

    @property
    def all_warm(self) -> bool:
        return all(slot.warmup.is_warm for slot in self.slots if not slot.is_attached)

    @property
    def can_serve(self) -> bool:
        return any(
            slot.listening and slot.warmup.is_warm and worker_answers(slot.silence, self._timeouts)
            for slot in self.slots
        )

    @property
    def can_queue(self) -> bool:
        return self._settings.queues_while_recovering and any(
            slot.listening and worker_answers(slot.silence, self._timeouts) for slot in self.slots
        )

    def have_judged(self, lost_run: int) -> bool:
        return all(slot.lost_run == lost_run for slot in self.slots if slot.link)

    def is_empty_since(self, closed_at: float) -> bool:
        """Whether no request is left or can come, if bulletins refuse them from that time on."""
        return time.monotonic() >= closed_at and not any(
            slot.link and (slot.bulletin_at < closed_at or slot.in_flight) for slot in self.slots
        )

    def start(self) -> None:
        for slot in self.slots:
            self._spawn(slot)

    def slot_of(self, link: Link) -> Slot | None:
        return next((slot for slot in self.slots if slot.link is link), None)

    def welcome(self, link: Link, hello: Hello, lifecycle: Lifecycle, swept: int) -> Welcome:
        pid = hello.pid
        slot = next((s for s in self.slots if s.process and s.process.pid == pid), None)
        if slot is None:
            taken = {slot.number for slot in self.slots}
            slot = Slot(next(n for n in itertools.count() if n not in taken), is_attached=True)
            slot.process = self._processes.watch(Process("worker", f"worker {slot.number}", pid))
            self.slots.append(slot)
            logger.info("%s has attached", slot.process)
        slot.link = link
        if slot.process is not None:
            self.accounts.open(slot.process, hello.ledger_path)
        return Welcome(
            number=slot.number,
            listen_when_warm=lifecycle.has_served or slot.is_attached,
            warm_engine_shapes=slot.number == 0 and not lifecycle.run.is_warm,
            segments_swept=swept,
            serial=next(self._serials),
        )

    def introduce_engine(self, link: Link) -> None:
        if self._restored is not None:
            link.send(self._restored)

    def gain_engine(self, restored: EngineRestored) -> None:
        self._restored, self.facts = restored, restored.facts
        self.tell(restored)

    def lose_engine(self, loss: EngineLost) -> None:
        self._restored = None
        for slot in self.slots:
            slot.warmup = Warmup()
        self.tell(loss)

    def on_report(self, slot: Slot, report: WorkerReport) -> bool:
        """True if the worker's standing has changed."""
        before = slot.standing
        slot.listening, slot.bulletin_at = report.listening, report.bulletin_at
        slot.in_flight, slot.silence = report.in_flight, 0.0
        slot.unfinished, slot.oldest_at = report.unfinished, report.oldest_at
        slot.held, slot.untried, slot.lost_run = report.held, report.untried, report.lost_run
        slot.queued, slot.queued_samples = report.queued, report.queued_samples
        if self._restored is not None and report.run == self._restored.run:
            slot.warmup = report.warmup
        slot.prefill_pending_tokens = report.prefill_pending_tokens
        self.dropped_log_lines += report.dropped_log_lines - slot.dropped_log_lines
        slot.dropped_log_lines = report.dropped_log_lines
        slot.has_streams = report.has_streams
        if slot.process is not None:
            self.accounts.on_report(slot.process, report.outcomes)
        return before != slot.standing

    def on_end(self, process: Process) -> None:
        slot = next(slot for slot in self.slots if slot.process is process)
        position = self.slots.index(slot)
        self.accounts.close(process)
        if slot.is_attached:
            del self.slots[position]
            return
        if not self._replacing:
            self.slots[position] = Slot(slot.number)
            return
        delay = (
            _FIRST_BACKOFF if time.monotonic() - slot.started_at > _STABLE_AFTER else slot.backoff
        )
        fresh = self.slots[position] = Slot(slot.number, backoff=min(delay * 2, _LONGEST_BACKOFF))
        if slot.warmup.state == "failed":
            fresh.warmup = slot.warmup
        self.restarts += 1
        cause = f": {slot.failure}" if slot.failure else ""
        logger.warning("%s%s; replacing it in %g s", process.describe_end(), cause, delay)
        fresh.started_at = time.monotonic() + delay

    def step(self) -> None:
        """Make the workers match the slots, whatever went wrong before."""
        for slot in self.slots:
            if slot.process is None:
                if time.monotonic() >= slot.started_at:
                    self._spawn(slot)
                continue
            slot.silence += self._settings.tick
            if worker_is_lost(slot.silence, self._timeouts, said_hello=slot.link is not None):
                slot.failure = f"it had been silent for {slot.silence:.0f} s"
                self._processes.kill(slot.process)

    def publish(self, bulletin: Bulletin) -> None:
        for slot in self.slots:
            if slot.link is not None:
                slot.link.send_unless_backed_up(bulletin)

    def tell(self, message: EngineRestored | EngineLost | AbortInWorkers | Stop) -> None:
        for slot in self.slots:
            if slot.link is not None:
                slot.link.send(message)

    def stop_replacing(self) -> None:
        self._replacing = False

    def stop(self, order: Stop) -> None:
        self.stop_replacing()
        self.tell(order)

    def _spawn(self, slot: Slot) -> None:
        if not self._replacing:
            return
        name, slot.started_at = f"worker {slot.number}", time.monotonic()
        try:
            slot.process = self._processes.spawn("worker", name, dict(os.environ))
        except OSError as error:
            logger.error("cannot start %s: %s; trying again in %g s", name, error, slot.backoff)
            slot.started_at += slot.backoff
            slot.backoff = min(slot.backoff * 2, _LONGEST_BACKOFF)
