"""Counts a worker's share of the series of SGLang's own front end."""

from bisect import bisect_left
from typing import TYPE_CHECKING

from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.front_end_series import (
    END_TO_END,
    FIRST_TOKEN,
    INTER_TOKEN,
    bucket_bounds,
)
from smg_grpc_servicer.stats import Tally

if TYPE_CHECKING:
    from smg_grpc_servicer.worker.requests.stream import Sample


class FrontEndMeter:
    """A series is a list of numbers: one value, or a sum and each bucket's count."""

    def __init__(self, facts: EngineFacts, tally: Tally) -> None:
        self._tally = tally
        self._bounds = bucket_bounds(facts.series)
        self._times_tokens = facts.disaggregation != "prefill"

    def on_tokens(self, sample: "Sample", count: int, now: float) -> None:
        if sample.last_token_at:
            self._observe(INTER_TOKEN, "", now - sample.last_token_at, count)
        elif self._times_tokens:
            self._observe(FIRST_TOKEN, _streams(sample), now - sample.stream.started_at)

    def on_end(self, sample: "Sample", now: float) -> None:
        streams = _streams(sample)
        self._count("prompt_tokens_total", streams, sample.prompt_tokens)
        brought = len(sample.past.tokens) if sample.past else 0
        self._count("generation_tokens_total", streams, len(sample.tokens) - brought)
        self._count("num_requests_total", streams, 1)
        self._observe(END_TO_END, streams, now - sample.stream.started_at)
        by_source = sample.finish.cache_sources if sample.finish else None
        if not by_source or sample.is_continued:
            by_source = {"total": sample.cached_tokens}
        for source, count in by_source.items():
            if count:
                self._count("cached_tokens_total", source, count)

    def _count(self, name: str, label: str, amount: int) -> None:
        self._tally.stats.front_end.setdefault((name, label), [0.0])[0] += amount

    def _observe(self, name: str, label: str, seconds: float, events: int = 1) -> None:
        bounds, series = self._bounds[name], self._tally.stats.front_end
        numbers = series.get((name, label))
        if numbers is None:
            numbers = series[name, label] = [0.0] * (len(bounds) + 2)
        numbers[0] += seconds
        numbers[1 + bisect_left(bounds, seconds / events)] += events


def _streams(sample: "Sample") -> str:
    return "true" if sample.stream.is_incremental else "false"
