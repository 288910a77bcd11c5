"""The series of SGLang's own front end, which dashboards and autoscalers look for.

They follow its rules: each sample counts as a request, tokens count when it ends, and latencies
include requests that do not stream.
"""

import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from smg_grpc_servicer.ipc.facts import EngineFacts, SeriesLayout
from smg_grpc_servicer.stats import Tally

if TYPE_CHECKING:
    from prometheus_client.core import Metric

    from smg_grpc_servicer.worker.streams import Sample

_SECONDS = (0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200, 400)
_MILLISECONDS = (2, 4, 6, 8, 10, 15, 20, 25, 30, 35, 40, 60, 80, 100, 200, 400, 600, 800)
_FIRST_TOKEN, _INTER_TOKEN = "time_to_first_token_seconds", "inter_token_latency_seconds"
_END_TO_END = "e2e_request_latency_seconds"
_STREAMING = ("is_streaming", ("true", "false"))
# Each one's meaning, and its own label with the values that exist from the start.
_SERIES: dict[str, tuple[str, tuple[str, tuple[str, ...]]]] = {
    "prompt_tokens_total": ("Prompt tokens of requests that have ended.", _STREAMING),
    "generation_tokens_total": ("Tokens made for requests that have ended.", _STREAMING),
    "cached_tokens_total": ("Prompt tokens found in a cache.", ("cache_source", ("device",))),
    "num_requests_total": ("Requests that have ended.", _STREAMING),
    _FIRST_TOKEN: ("Until a request's first output.", _STREAMING),
    _INTER_TOKEN: ("Between a request's tokens.", ("", ("",))),
    _END_TO_END: ("Until a request has ended.", _STREAMING),
}


def _bounds(layout: SeriesLayout) -> dict[str, Sequence[float]]:
    between_tokens = (*(each / 1000 for each in _MILLISECONDS), 1, 2, 4, 6, 8)
    return {
        _FIRST_TOKEN: sorted(layout.first_token or _SECONDS),
        _INTER_TOKEN: sorted(layout.inter_token or between_tokens),
        _END_TO_END: sorted(layout.end_to_end or (*_SECONDS, 600, 1200, 1800, 2400)),
    }


class FrontEndMeter:
    """In a worker. A series is a list of numbers: one value, or a sum and each bucket's count."""

    def __init__(self, facts: EngineFacts, tally: Tally) -> None:
        self._tally = tally
        self._bounds = _bounds(facts.series)
        self._times_tokens = facts.disaggregation != "prefill"

    def on_tokens(self, sample: "Sample", count: int, now: float) -> None:
        if sample.last_token_at:
            self._observe(_INTER_TOKEN, "", now - sample.last_token_at, count)
        elif self._times_tokens:
            self._observe(_FIRST_TOKEN, _streams(sample), now - sample.stream.started_at)

    def on_end(self, sample: "Sample", now: float) -> None:
        streams = _streams(sample)
        self._count("prompt_tokens_total", streams, sample.prompt_tokens)
        self._count("generation_tokens_total", streams, len(sample.tokens))
        self._count("num_requests_total", streams, 1)
        self._observe(_END_TO_END, streams, now - sample.stream.started_at)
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


def front_end_metrics(
    layout: SeriesLayout, series: dict[tuple[str, str], list[float]]
) -> Iterator["Metric"]:
    # Imported here, since workers have no use for it.
    from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
    from prometheus_client.utils import floatToGoString

    all_bounds = _bounds(layout)
    for name, (meaning, (own_label, usual)) in _SERIES.items():
        bounds = all_bounds.get(name, ())
        found = dict.fromkeys(usual, [0.0] * (len(bounds) + 2))
        found |= {label: numbers for (each, label), numbers in series.items() if each == name}
        names = [*layout.labels, *([own_label] if own_label else [])]
        kind = HistogramMetricFamily if bounds else CounterMetricFamily
        family = kind(f"sglang:{name}", meaning, labels=names)
        for label, (total, *counts) in found.items():
            values = [*layout.labels.values(), label][: len(names)]
            if isinstance(family, HistogramMetricFamily):
                edges = [*map(floatToGoString, bounds), "+Inf"]
                buckets = list(zip(edges, itertools.accumulate(counts), strict=True))
                family.add_metric(values, buckets, total)
            else:
                family.add_metric(values, total)
        yield family
