"""What streaming through this server costs the engine, with each scheduler alone on a core.

Two processes of the same scheduler differ, so each round starts every side anew. The sides then
take short turns, which pairs them in time, and a round gives one figure for each.
"""

import contextlib
import itertools
import math
import operator
import os
import statistics
from collections import defaultdict
from typing import NamedTuple

import psutil

from benchmarks import contenders, sglangs_own
from benchmarks.contenders import HTTP, OFFLINE, OURS, OURS_NEWEST
from benchmarks.load import run_streams
from tests.support.models import CPU_FLAGS
from tests.support.quick_starts import models_other_than
from tests.support.server import ROOT

MEASURE = "tokens/s, scheduler on its own core"
STEP_CPU = "scheduler's CPU per step, 256 streams (ms)"
STEP_FAULTS = "scheduler's page faults per step, 128 streams"
ENDS = "before and after the full steps, 128 streams (ms)"
# Streams, and tokens for each.
FOR_SPEED, FOR_STEPS = (128, 64), (256, 24)
TURNS = 3
_NEARLY_ALL = 0.95


class _Step(NamedTuple):
    size: float
    seconds: float
    cpu: float
    faults: float


def measure(directory, rounds, record, disabled=()):
    """Each value of `disabled` adds a side: ours, with that for --disable-patches."""
    sides = {OURS: _ours(), OFFLINE: sglangs_own.offline_engine, HTTP: sglangs_own.http_server}
    sides |= {f"without {names}": _ours("--disable-patches", names) for names in disabled}
    for number in range(rounds):
        print(f"throughput: new schedulers, {number + 1} of {rounds}", flush=True)
        _one_round(sides, directory, record)


def _ours(*more_flags):
    @contextlib.contextmanager
    def running(directory, flags, env):
        def seconds_for(streams, tokens):
            contenders.wait_healthy(server, OURS)
            return run_streams(server.address, streams, tokens).seconds

        with contenders.launch(OURS_NEWEST, directory, *flags, *more_flags, env=env) as server:
            yield seconds_for

    return running


def _one_round(sides, directory, record):
    meters = {name: directory / f"steps-{number}" for number, name in enumerate(sides)}
    figures = {name: defaultdict(list) for name in sides}
    with contextlib.ExitStack() as stack:
        flags = (*CPU_FLAGS, *contenders.tiny_model())
        loads = {
            name: stack.enter_context(start(directory, flags, _environment(meters[name])))
            for name, start in sides.items()
        }
        for load in loads.values():
            load(FOR_STEPS[0], 4)
        stack.enter_context(_schedulers_on_their_own_core())
        for name in contenders.in_turns(loads, TURNS, "speed"):
            seconds, steps = _one_turn(loads[name], meters[name], *FOR_SPEED)
            figures[name][MEASURE].append(math.prod(FOR_SPEED) / seconds)
            figures[name][STEP_FAULTS] += [step.faults for step in steps]
            figures[name][ENDS].append(1000 * (seconds - sum(step.seconds for step in steps)))
        for name in contenders.in_turns(loads, TURNS, "steps"):
            _, steps = _one_turn(loads[name], meters[name], *FOR_STEPS)
            figures[name][STEP_CPU] += [1000 * s.cpu * FOR_STEPS[0] / s.size for s in steps]
    for name, by_measure in figures.items():
        for measure, values in by_measure.items():
            record(measure, name, statistics.mean(values))


def _environment(meter):
    return {
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT / "benchmarks" / "step_meter"),
        "STEP_METER": str(meter),
        "SGLANG_DISABLED_MODEL_ARCHS": models_other_than("gpt2"),
    }


def _one_turn(load, meter, streams, tokens):
    """Its seconds, and its steps with a full batch."""
    meter.write_text("")
    seconds = load(streams, tokens)
    lines = [tuple(map(float, line.split())) for line in meter.read_text().splitlines()]
    # Over HTTP, a burst's first request can be over before the others arrive.
    return seconds, [
        _Step(size, *map(operator.sub, after, before))
        for (size, *before), (next_size, *after) in itertools.pairwise(lines)
        if size == next_size >= _NEARLY_ALL * streams
    ]


@contextlib.contextmanager
def _schedulers_on_their_own_core():
    cores, me = sorted(os.sched_getaffinity(0)), psutil.Process()
    try:
        for process in (me, *me.children(recursive=True)):
            _pin(process, cores[:1] if contenders.is_scheduler(process) else cores[1:])
        yield
    finally:
        _pin(me, cores)


def _pin(process, cores):
    for thread in process.threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
