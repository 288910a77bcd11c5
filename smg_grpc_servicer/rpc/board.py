"""Holds the newest status for the services to read. It decides nothing but its own staleness."""

import asyncio
import math
import time

from smg_grpc_servicer.health.freshness import Freshness
from smg_grpc_servicer.proto.status_pb2 import ServerStatus, Verdict


class Board:
    def __init__(self, stale_after: float) -> None:
        self._freshness = Freshness(stale_after, time.monotonic())
        self._status = ServerStatus()
        self._verdicts: dict[str, Verdict] = {}
        self._replaced = asyncio.Event()
        self._flipped = asyncio.Event()
        self._passing: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None

    def post(self, status: ServerStatus, decided_at: float) -> None:
        self._status = status
        self._verdicts = {verdict.service: verdict for verdict in status.verdicts}
        self._freshness.renewed(decided_at)
        self._replaced.set()
        self._replaced = asyncio.Event()
        passing = {verdict.service for verdict in status.verdicts if verdict.serving}
        if passing != self._passing:
            self._flipped.set()
            self._flipped, self._passing = asyncio.Event(), passing
        if self._timer is None:
            self._keep_looking()

    def status(self) -> ServerStatus:
        self._expire()
        return self._status

    def verdict(self, service: str) -> Verdict | None:
        self._expire()
        return self._verdicts.get(service)

    def watch(self, *, verdicts_only: bool = False) -> "Watch":
        return Watch(self, verdicts_only=verdicts_only)

    def _keep_looking(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._freshness.look_every, self._keep_looking)
        self._expire()

    def _expire(self) -> None:
        if not self._freshness.has_expired(time.monotonic()):
            return
        for verdict in self._status.verdicts:
            if expired := self._freshness.once_expired(verdict.service):
                verdict.serving, verdict.reason = expired
        self.post(self._status, math.inf)


class Watch:
    """One watcher's place. It has no queue: whoever reads slowly skips to the newest status."""

    def __init__(self, board: Board, *, verdicts_only: bool) -> None:
        self._board = board
        self._verdicts_only = verdicts_only
        self._event = self._newest()

    async def changed(self) -> None:
        """Return once the status may differ from what it was at the previous return."""
        await self._event.wait()
        self._event = self._newest()

    def _newest(self) -> asyncio.Event:
        return self._board._flipped if self._verdicts_only else self._board._replaced
