"""Holds the newest status for the services to read. It decides nothing but its own staleness."""

import asyncio
import contextlib
import math
import time

from smg_grpc_servicer.proto.status_pb2 import ServerStatus, Verdict


class Board:
    def __init__(self, stale_after: float) -> None:
        self._stale_after = stale_after
        self._status = ServerStatus()
        self._verdicts: dict[str, Verdict] = {}
        self._fresh_until = math.inf
        self._replaced = asyncio.Event()

    def post(self, status: ServerStatus, decided_at: float) -> None:
        self._status = status
        self._verdicts = {verdict.service: verdict for verdict in status.verdicts}
        self._fresh_until = decided_at + self._stale_after
        self._replaced.set()
        self._replaced = asyncio.Event()

    def status(self) -> ServerStatus:
        self._expire()
        return self._status

    def verdict(self, service: str) -> Verdict | None:
        self._expire()
        return self._verdicts.get(service)

    def watch(self) -> "Watch":
        return Watch(self)

    def _expire(self) -> None:
        if time.monotonic() <= self._fresh_until:
            return
        for verdict in self._status.verdicts:
            # That warm-up has finished once stays true.
            if verdict.service != "startup":
                verdict.serving = False
                verdict.reason = f"the supervisor has been silent for over {self._stale_after:g} s"
        self.post(self._status, math.inf)


class Watch:
    """One watcher's place. It has no queue: whoever reads slowly skips to the newest status."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._replaced = board._replaced

    async def changed(self) -> None:
        """Return once the status may differ from what it was at the previous return."""
        remaining = self._board._fresh_until - time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if math.isinf(remaining) else remaining):
                await self._replaced.wait()
        self._replaced = self._board._replaced
