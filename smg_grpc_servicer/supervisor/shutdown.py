"""A server's end: the signals that ask for it, the drain, and the order in which processes go."""

import asyncio
import itertools
import logging
import signal
import socket
import time
from collections import deque
from collections.abc import Callable

from smg_grpc_servicer.errors import FatalError, UnsoundEngineError, quoted
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.link import Link
from smg_grpc_servicer.ipc.reports import Stop
from smg_grpc_servicer.logs.lines import TIME_FORMAT
from smg_grpc_servicer.supervisor.full_folders import full_folders
from smg_grpc_servicer.supervisor.leader import leader_is_gone
from smg_grpc_servicer.supervisor.monitor import Monitor
from smg_grpc_servicer.supervisor.pool import WorkerPool
from smg_grpc_servicer.supervisor.processes import Processes
from smg_grpc_servicer.waiting import wait_for

logger = logging.getLogger(__name__)

# Seconds that each gets to exit by itself.
_WORKER_GRACE = 1.5
_SCHEDULER_GRACE = 3.0
# Enough to see the longest gap where several Prometheus servers take turns.
_SCRAPES_KEPT = 5
_LONGEST_WAIT_FOR_A_SCRAPE = 90.0
_FOR_THE_REPLY = 0.5
_SHUT_DOWN = "the server has shut down"


class Shutdown:
    def __init__(
        self,
        instance: Instance,
        monitor: Monitor,
        pool: WorkerPool,
        processes: Processes,
        publish: Callable[[], None],
    ) -> None:
        self._instance = instance
        self._settings = instance.settings
        self.node = self._settings.node_name or socket.gethostname()
        self.blames_the_machine = False
        # When the metrics were last asked for.
        self._scrapes: deque[float] = deque(maxlen=_SCRAPES_KEPT)
        self._scraped_news = ("", 0)
        self._monitor = monitor
        self._lifecycle = monitor.lifecycle
        self._pool = pool
        self._processes = processes
        self._publish = publish
        self._has_begun = asyncio.Event()
        self._second_signal: int | None = None
        self._failed_at = ""
        # From here on we end the processes ourselves, and their ends mean nothing.
        self.is_stopping = False

    def listen_for_signals(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_signal, number)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
            loop.add_signal_handler(signal.SIGHUP, self._begin_draining)

    def fail(self, cause: str) -> None:
        if not self.is_stopping:
            self._failed_at = self._failed_at or time.strftime(TIME_FORMAT)
            if full := full_folders(self._instance):
                cause = f"{cause}; {full}"
            self._lifecycle.fail(cause, time.monotonic())
            self._has_begun.set()
            self._publish()

    def blame_the_machine(self, cause: str) -> None:
        if not (self.is_stopping or self._lifecycle.failure):
            self.blames_the_machine = True
        self.fail(f"{cause}, and no request is to blame: check node {quoted(self.node)}")

    @property
    def failure(self) -> str:
        return self._lifecycle.failure

    def on_scrape(self, now: float) -> None:
        self._scrapes.append(now)
        self._scraped_news = self._news

    async def outlast_a_scrape(self) -> None:
        """Only this process can tell Prometheus whom it hurt at the end, and why it failed."""
        gaps = [later - earlier for earlier, later in itertools.pairwise(self._scrapes)]
        if not gaps or self._scraped_news == self._news:
            return
        due_at = self._scrapes[-1] + min(1.5 * max(gaps), _LONGEST_WAIT_FOR_A_SCRAPE)
        if (patience := due_at - time.monotonic()) > 0:
            logger.info("waiting up to %.0f s for a last scrape; a signal skips that", patience)
            if await self.wait(lambda: self._scraped_news == self._news, patience):
                await asyncio.sleep(_FOR_THE_REPLY)

    @property
    def _news(self) -> tuple[str, int]:
        return self.failure, self._pool.accounts.hurt

    async def drained(self) -> None:
        """Waits for a signal or a failure, and then for the requests."""
        await self._has_begun.wait()
        settings, lifecycle = self._settings, self._lifecycle
        if not lifecycle.has_served:
            return

        def cut_short() -> bool:
            return bool(lifecycle.failure) or self.is_stopping

        closed_at = lifecycle.since + settings.drain_delay
        await self.wait(cut_short, closed_at - time.monotonic())
        self._publish()

        def is_drained() -> bool:
            return cut_short() or self._pool.is_empty_since(closed_at)

        if settings.is_follower:
            await self._outlast_node_0(cut_short)
        elif not await self.wait(is_drained, settings.drain_timeout) and self._pool.in_flight:
            logger.warning("ending %d requests that have not finished", self._pool.in_flight)

    async def _outlast_node_0(self, cut_short: Callable[[], bool]) -> None:
        """A follower's schedulers serve node 0's streams, of which it knows nothing."""
        settings, facts = self._settings, self._pool.facts
        loss: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if facts and facts.rendezvous:
            loss = asyncio.create_task(leader_is_gone(facts.rendezvous, settings.stall_timeout))
        await self.wait(lambda: cut_short() or loss.done(), settings.drain_timeout)
        if not loss.cancel():
            logger.warning("node 0 is gone, so nothing is left to drain")

    async def stop(self, manager: Link | None) -> None:
        # A hung engine would not read the order to exit.
        is_live = self._monitor.judge(time.monotonic()).services["liveness"].serving
        self.is_stopping = True
        failure = self._lifecycle.failure
        self._pool.stop(Stop(failure or _SHUT_DOWN, is_orderly=not failure))

        def none_left(role: str) -> bool:
            return all(process.role != role for process in self._processes.watched.values())

        await self.wait(lambda: none_left("worker"), _WORKER_GRACE)
        if manager is not None and is_live:
            manager.send(Stop(_SHUT_DOWN))
            await self.wait(lambda: none_left("scheduler"), _SCHEDULER_GRACE)

    async def wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        """A second signal ends every wait."""
        await wait_for(lambda: condition() or self._second_signal is not None, seconds)
        return condition()

    def exit_code(self) -> int:
        """Raises FatalError with the cause of a failure."""
        if self._lifecycle.failure:
            kind = UnsoundEngineError if self.blames_the_machine else FatalError
            error = kind(self._lifecycle.failure)
            if self._lifecycle.has_served:
                lost = self._pool.lost_requests
                stamp = f"[{self._failed_at} supervisor] " * (self._settings.log_format == "text")
                error.context = f"{stamp}requests lost: {lost}; "
            raise error
        return 0 if self._second_signal is None else 128 + self._second_signal

    def _on_signal(self, number: int) -> None:
        if self._has_begun.is_set():
            self._second_signal = number
        self._begin_draining()

    def _begin_draining(self) -> None:
        """SIGHUP comes straight here: a terminal that closes may send it twice."""
        self._lifecycle.drain(time.monotonic())
        self._publish()
        self._has_begun.set()
