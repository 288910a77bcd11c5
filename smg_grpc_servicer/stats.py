"""Request statistics. Workers count in plain integers; the supervisor adds their counts up."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import zip_longest
from typing import TypeVar

import msgspec

LENGTH_BOUNDS = tuple(float(1 << power) for power in range(21))
_Key = TypeVar("_Key")


class Histogram(msgspec.Struct):
    # By the position of a bucket's upper bound. Most reports fill few of them.
    counts: dict[int, int] = {}
    total: float = 0.0

    def observe(self, bounds: Sequence[float], amount: float, events: int = 1) -> None:
        """Record `events` that took `amount` between them."""
        counts, bucket = self.counts, bisect_left(bounds, amount / events)
        counts[bucket] = counts.get(bucket, 0) + events
        self.total += amount

    def add(self, other: "Histogram") -> None:
        _add_counts(self.counts, other.counts)
        self.total += other.total


class RequestStats(msgspec.Struct):
    # By method, then by status code.
    rpcs: dict[str, dict[str, int]] = {}
    # By transport.
    image_requests: dict[str, int] = {}
    finish_reasons: dict[str, int] = {}
    prompt_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0
    resumed: int = 0
    retractions: int = 0
    # Under --enable-metrics, by name and label: see worker/requests/front_end_meter.py.
    front_end: dict[tuple[str, str], list[float]] = {}
    first_token: Histogram = msgspec.field(default_factory=Histogram)
    first_output: Histogram = msgspec.field(default_factory=Histogram)
    inter_token: Histogram = msgspec.field(default_factory=Histogram)
    end_to_end: Histogram = msgspec.field(default_factory=Histogram)
    queue_time: Histogram = msgspec.field(default_factory=Histogram)
    prompt_length: Histogram = msgspec.field(default_factory=Histogram)
    output_length: Histogram = msgspec.field(default_factory=Histogram)

    def count_rpc(self, method: str, code: str, calls: int = 1) -> None:
        codes = self.rpcs.setdefault(method, {})
        codes[code] = codes.get(code, 0) + calls

    def count_images(self, transport: str) -> None:
        self.image_requests[transport] = self.image_requests.get(transport, 0) + 1

    def add(self, other: "RequestStats") -> None:
        for method, codes in other.rpcs.items():
            _add_counts(self.rpcs.setdefault(method, {}), codes)
        _add_counts(self.image_requests, other.image_requests)
        _add_counts(self.finish_reasons, other.finish_reasons)
        for key, numbers in other.front_end.items():
            mine = self.front_end.get(key, ())
            self.front_end[key] = list(map(sum, zip_longest(mine, numbers, fillvalue=0.0)))
        for name, theirs in msgspec.structs.asdict(other).items():
            if isinstance(theirs, Histogram):
                getattr(self, name).add(theirs)
            elif isinstance(theirs, int):
                setattr(self, name, getattr(self, name) + theirs)


class Tally:
    """The statistics that a worker has not reported yet."""

    _EMPTY = RequestStats()

    def __init__(self, latency_bounds: Sequence[float]) -> None:
        self.stats = RequestStats()
        self.latency_bounds = latency_bounds

    def take(self) -> RequestStats | None:
        if self.stats == self._EMPTY:
            return None
        taken, self.stats = self.stats, RequestStats()
        return taken


def _add_counts(mine: dict[_Key, int], theirs: dict[_Key, int]) -> None:
    for key, count in theirs.items():
        mine[key] = mine.get(key, 0) + count
