"""Exposes the series of SGLang's own front end, from what the workers have counted."""

import itertools
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from smg_grpc_servicer.ipc.facts import SeriesLayout
from smg_grpc_servicer.ipc.front_end_series import SERIES, bucket_bounds


def front_end_metrics(
    layout: SeriesLayout, series: dict[tuple[str, str], list[float]]
) -> Iterator[Metric]:
    all_bounds = bucket_bounds(layout)
    for name, (meaning, (own_label, usual)) in SERIES.items():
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
