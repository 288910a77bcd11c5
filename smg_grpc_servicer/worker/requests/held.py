"""The requests that wait in a worker for an engine: those that one had begun, and new ones."""

import time
from collections.abc import Iterator

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.worker.requests.stream import Stream


class Held:
    def __init__(self, most_queued_samples: int) -> None:
        self._most_queued_samples = most_queued_samples
        # Since when, in the order of their arrival.
        self._since: dict[Stream, float] = {}
        self._queued: dict[Stream, int] = {}
        self.queued_samples = 0
        # As the newest bulletin has it.
        self.queued_samples_of_others = 0
        self.may_resume = False

    def __contains__(self, stream: Stream) -> bool:
        return stream in self._since

    def __iter__(self) -> Iterator[Stream]:
        return iter(list(self._since))

    def __len__(self) -> int:
        return len(self._since)

    @property
    def begun(self) -> int:
        return sum(stream.is_live for stream in self._since if stream.attempts)

    @property
    def queued(self) -> int:
        return len(self._queued)

    @property
    def free_tickets(self) -> list[str]:
        """Of those that a relay may take elsewhere."""
        waiting = (stream for stream in self._since if stream.ticket and stream.is_live)
        return [stream.ticket for stream in waiting if not stream.is_suspect]

    def check_room(self, samples: int) -> None:
        limit = self._most_queued_samples
        if self.queued_samples + self.queued_samples_of_others + samples > limit:
            raise RequestError(
                "RESOURCE_EXHAUSTED",
                f"the engine is restarting, and --max-paused-requests ({limit}) wait already",
            )

    def add(self, stream: Stream) -> None:
        self._since[stream] = time.monotonic()
        if stream.on_event is not None:
            stream.on_event("hold")
        if not stream.attempts:
            self._queued[stream] = len(stream.samples)
            self.queued_samples += len(stream.samples)

    def remove(self, stream: Stream) -> None:
        self._since.pop(stream, None)
        self.queued_samples -= self._queued.pop(stream, 0)

    def since_before(self, then: float) -> list[Stream]:
        return [stream for stream, since in self._since.items() if since <= then]
