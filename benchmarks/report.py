"""Prints, saves and plots the measurements, and sets them against the targets."""

import json
import os
import platform
import re
import statistics
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks import relay, starts, throughput, trials, tricks
from benchmarks.contenders import FLOOR, HTTP, OFFLINE, OURS, PYTHON, RUST
from benchmarks.pairs import ratio_and_noise
from benchmarks.scripted import HELD, SHAPES, flat_out

CPU, HEALTH = "CPU per token (us)", "HealthCheck, idle (ms)"
# Each round gives one figure for each side, so their ratios are taken round by round.
PAIRED = (throughput.MEASURE, throughput.STEP_CPU)
# Our measure, what it is divided by, and the bound. A negative bound is a floor.
TARGETS = [
    (CPU, (CPU, PYTHON), 0.45),
    *(
        (f"CPU per {unit} (us)", (f"CPU per {unit} (us)", PYTHON), 0.5)
        for unit in ("short request", "token with top-5 logprobs", "Embed")
    ),
    (throughput.MEASURE, (throughput.MEASURE, OFFLINE), -0.95),
    (throughput.MEASURE, (throughput.MEASURE, HTTP), -1.1),
    (throughput.STEP_CPU, (throughput.STEP_CPU, HTTP), 1),
    (starts.START, (starts.START, PYTHON), 0.6),
    (starts.RECOVERY, (starts.START, OURS), 1 / 3),
    (starts.RECOVERY, (starts.START, PYTHON), 1 / 5),
    (HELD, None, 1),
    *((trials.steps(streams), None, 4) for streams in trials.STREAMS),
    (relay.GAP, None, 1),
    *((relay.cpu(streams), (relay.cpu(streams), relay.BARE), 1.3) for streams, *_ in relay.LOADS),
    ("front-end memory (MiB)", ("front-end memory (MiB)", PYTHON), 1),
    *((tricks.CPU, (tricks.CPU, f"without {trick}"), 0.9) for trick in tricks.TRICKS),
    (tricks.MEMORY, (tricks.MEMORY, "without heap trims"), 0.9),
    (flat_out(*SHAPES[0]), (CPU, RUST), 1),
    ("tokens/s, flat out", None, -100_000),
    *(
        (name, (name, PYTHON), 1)
        for load in ("1 stream", "128 streams")
        for name in (f"first token, {load} (ms)", f"inter-token, {load} (ms)")
    ),
    (HEALTH, (HEALTH, PYTHON), 1 / 300),
    (HEALTH, (HEALTH, FLOOR), 1.5),
    *((f"HealthCheck, {state} (ms)", None, 10) for state in ("idle", "busy", "frozen")),
    *((f"Check p99, {load} (ms)", None, 50) for load in ("saturated", "100 MB tensors")),
    *((f"Check maximum, {load} (ms)", None, 1000) for load in ("saturated", "100 MB tensors")),
    *((f"{role} memory (MiB)", None, 100) for role in ("supervisor", "worker")),
    ("worker memory after 2560 streams (MiB)", None, 100),
    ("worker memory after 100 MB tensors (MiB)", None, 100),
    ("idle CPU (% of a core)", None, 1),
    *((flat_out(*shape), (flat_out(*SHAPES[0]), OURS), 1.3) for shape in SHAPES[1:]),
]


def report(samples, directory):
    medians = {
        (measure, name): statistics.median(values)
        for measure, by_contender in samples.items()
        for name, values in by_contender.items()
    }

    def ratio_to(measure, divisor):
        if measure in PAIRED:
            return ratio_and_noise(samples[measure][OURS], samples[measure][divisor[1]])
        return medians[measure, OURS] / (medians[divisor] if divisor else 1), None

    figures = Table("Measure", "Contender", "Median", "Range", "Ours / it", "95% interval")
    for (measure, name), median in medians.items():
        values = samples[measure][name]
        is_compared = name != OURS and median
        ratio, interval = ratio_to(measure, (measure, name)) if is_compared else (None, None)
        figures.add_row(
            *(measure, name, f"{median:.4g}", f"{min(values):.4g} to {max(values):.4g}"),
            f"{ratio:.3g}" if is_compared else "",
            "{:.3g} to {:.3g}".format(*interval) if interval else "",
        )
    targets, verdicts = Table("Ours", "Divided by", "Value", "Target", ""), []
    for measure, divisor, bound in TARGETS:
        if (measure, OURS) not in medians or (divisor and divisor not in medians):
            continue
        value, _ = ratio_to(measure, divisor)
        met = value <= bound if bound > 0 else value >= -bound
        verdicts.append({"measure": measure, "divided_by": divisor, "value": value, "met": met})
        by = (
            "" if not divisor else divisor[1] if divisor[0] == measure else ": ".join(divisor[::-1])
        )
        wanted = f"{'<=' if bound > 0 else '>='} {abs(bound):.4g}"
        targets.add_row(measure, by, f"{value:.4g}", wanted, "met" if met else "[red]MISSED")
    Console(width=140).print(figures, targets)
    directory.mkdir(exist_ok=True)
    results = {"hardware": _hardware(), "samples": samples, "targets": verdicts}
    (directory / "results.json").write_text(json.dumps(results, indent=1))
    if CPU in samples:
        _plot(samples, directory / "results.png")
    print(f"{results['hardware']}; results are in {directory}")


def _hardware():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    return f"{os.cpu_count()} cores of {processor}, Python {platform.python_version()}"


def _plot(samples, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.5), layout="constrained")
    measures = (CPU, HEALTH, "inter-token, 128 streams (ms)", "front-end memory (MiB)")
    for axes, measure in zip(figure.subplots(2, 2).flat, measures, strict=True):
        names = list(samples[measure])
        medians = [statistics.median(samples[measure][name]) for name in names]
        axes.barh(
            names, medians, color=["tab:blue" if OURS in name else "silver" for name in names]
        )
        for name, median in zip(names, medians, strict=True):
            values = samples[measure][name]
            axes.plot(values, [name] * len(values), "k.", markersize=3)
            axes.annotate(f"{median:.4g}", (max(values), name), (6, -3), textcoords="offset points")
        axes.set(title=measure, xscale="log" if measure == HEALTH else "linear")
        axes.margins(x=0.2)
        axes.invert_yaxis()
    figure.suptitle("Medians, with a dot for each round. Shorter is better.")
    figure.savefig(path, dpi=110)
