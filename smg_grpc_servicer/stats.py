"""Request statistics. Workers count in plain integers; the supervisor adds their counts up."""

from bisect import bisect_left
from itertools import zip_longest

import msgspec

LATENCY_BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6),
    *(1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0),
)


class Histogram(msgspec.Struct):
    counts: list[int] = msgspec.field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS) + 1))
    total: float = 0.0

    def observe(self, seconds: float, events: int = 1) -> None:
        """Record `events` that took `seconds` between them."""
        self.counts[bisect_left(LATENCY_BOUNDS, seconds / events)] += events
        self.total += seconds

    def add(self, other: "Histogram") -> None:
        self.counts = [
            mine + theirs for mine, theirs in zip(self.counts, other.counts, strict=True)
        ]
        self.total += other.total


class RequestStats(msgspec.Struct):
    # By method, then by status code.
    rpcs: dict[str, dict[str, int]] = {}
    # By transport.
    image_requests: dict[str, int] = {}
    prompt_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0
    resumed: int = 0
    # Under --enable-metrics, by name and label: see observability/front_end.py.
    front_end: dict[tuple[str, str], list[float]] = {}
    first_token: Histogram = msgspec.field(default_factory=Histogram)
    inter_token: Histogram = msgspec.field(default_factory=Histogram)
    end_to_end: Histogram = msgspec.field(default_factory=Histogram)

    def count_rpc(self, method: str, code: str, calls: int = 1) -> None:
        codes = self.rpcs.setdefault(method, {})
        codes[code] = codes.get(code, 0) + calls

    def count_images(self, transport: str, requests: int = 1) -> None:
        self.image_requests[transport] = self.image_requests.get(transport, 0) + requests

    def add(self, other: "RequestStats") -> None:
        for method, codes in other.rpcs.items():
            for code, calls in codes.items():
                self.count_rpc(method, code, calls)
        for transport, requests in other.image_requests.items():
            self.count_images(transport, requests)
        self.prompt_tokens += other.prompt_tokens
        self.generated_tokens += other.generated_tokens
        self.cached_tokens += other.cached_tokens
        self.resumed += other.resumed
        for key, numbers in other.front_end.items():
            mine = self.front_end.get(key, ())
            self.front_end[key] = list(map(sum, zip_longest(mine, numbers, fillvalue=0.0)))
        self.first_token.add(other.first_token)
        self.inter_token.add(other.inter_token)
        self.end_to_end.add(other.end_to_end)


class Tally:
    """The statistics that a worker has not reported yet."""

    _EMPTY = RequestStats()

    def __init__(self) -> None:
        self.stats = RequestStats()

    def take(self) -> RequestStats | None:
        if self.stats == self._EMPTY:
            return None
        taken, self.stats = self.stats, RequestStats()
        return taken
