"""Starts the carriers, hears their reports, and replaces one that dies or falls silent."""

import asyncio
import logging
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.ipc.link import Link
from smg_grpc_servicer.relay.messages import CarrierReport, Drain, Layout, RelaySettings

logger = logging.getLogger(__name__)

_SILENT_SECONDS = 30
_START_AGAIN_AFTER = 0.5


@dataclass
class _Slot:
    link: Link | None = None
    report: CarrierReport | None = None
    silent_seconds: int = 0


class Carriers:
    def __init__(self, settings: RelaySettings, on_report: Callable[[CarrierReport], None]) -> None:
        self._settings = settings
        self._on_report = on_report
        self._slots = [_Slot() for _ in range(settings.workers)]
        self._layout = Layout([])
        self._drain: Drain | None = None
        self.restarts = 0

    @property
    def reports(self) -> list[CarrierReport]:
        return [slot.report for slot in self._slots if slot.report]

    async def run(self) -> None:
        """Until they have drained. Raises FatalError if one cannot start."""
        await asyncio.gather(*(self._keep(number) for number in range(len(self._slots))))

    def lay_out(self, layout: Layout) -> None:
        if layout != self._layout:
            self._layout = layout
            self._tell(layout)

    def drain(self, seconds: float) -> None:
        self._drain = Drain(seconds)
        self._tell(self._drain)

    def _tell(self, order: Layout | Drain) -> None:
        for slot in self._slots:
            if slot.link is not None:
                slot.link.send(order)

    async def _keep(self, number: int) -> None:
        slot, has_worked = self._slots[number], False
        while True:
            code = await self._live(number, slot)
            report, slot.report, slot.link = slot.report, None, None
            has_worked |= report is not None
            if self._drain is not None and code == 0:
                return
            if not has_worked:
                raise FatalError(f"carrier {number} cannot start: it ended with {code}")
            lost = report.streams if report else 0
            logger.error("carrier %d ended with %d, and %d streams with it", number, code, lost)
            self.restarts += 1
            if self._drain is not None:
                return
            await asyncio.sleep(_START_AGAIN_AFTER)

    async def _live(self, number: int, slot: _Slot) -> int:
        """Returns its exit code."""

        def hear(link: Link, report: CarrierReport) -> None:
            slot.report, slot.silent_seconds = report, 0
            self._on_report(report)

        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "smg_grpc_servicer.relay.carrier", str(number)),
                stdin=theirs.fileno(),
            )
        link = Link(CarrierReport, hear, lambda link: None)
        await asyncio.get_running_loop().connect_accepted_socket(lambda: link, ours)
        slot.link, slot.silent_seconds = link, 0
        for order in filter(None, (self._settings, self._layout, self._drain)):
            link.send(order)
        ending = asyncio.ensure_future(process.wait())
        # Counted in waits, since a coordinator that was held up has not been listening.
        while not (await asyncio.wait([ending], timeout=1))[0]:
            slot.silent_seconds += 1
            if slot.silent_seconds == _SILENT_SECONDS:
                process.kill()
        return ending.result()
