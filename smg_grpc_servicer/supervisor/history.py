"""The last few hundred events of a server."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from smg_grpc_servicer.proto import status_pb2

Kind = Literal["phase", "rank", "restart", "control", "worker", "quarantine"]
_MOST_EVENTS = 500
_LONGEST_REASON = 1000


@dataclass
class Event:
    kind: Kind
    summary: str
    reason: str
    # Monotonic. It is ongoing until it has an end.
    began_at: float
    ended_at: float | None = None


class History:
    def __init__(self) -> None:
        self._events: deque[Event] = deque(maxlen=_MOST_EVENTS)

    def begin(self, kind: Kind, summary: str, reason: str, began_at: float) -> Event:
        self._events.append(Event(kind, summary, reason, began_at))
        return self._events[-1]

    def add(self, kind: Kind, summary: str, reason: str = "", seconds: float = 0.0) -> None:
        """Of something that has just ended."""
        now = time.monotonic()
        self.begin(kind, summary, reason, now - seconds).ended_at = now

    @contextlib.contextmanager
    def during(self, kind: Kind, summary: str) -> Iterator[Event]:
        event = self.begin(kind, summary, "", time.monotonic())
        try:
            yield event
        finally:
            event.ended_at = time.monotonic()

    def read(self) -> status_pb2.History:
        history, now = status_pb2.History(), time.monotonic()
        to_unix_time = time.time() - now
        for event in self._events:
            history.events.add(
                time_seconds=event.began_at + to_unix_time,
                kind=event.kind,
                summary=event.summary,
                reason=event.reason[:_LONGEST_REASON],
                duration_seconds=(event.ended_at or now) - event.began_at,
                ongoing=event.ended_at is None,
            )
        return history
