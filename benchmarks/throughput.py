"""What streaming through this server costs the engine, with each scheduler alone on a core.

Two processes of the same scheduler differ, so each round starts every side anew. The sides then
take short turns, which pairs them in time, and a round gives one figure for each.
"""

import contextlib
import itertools
import os
import statistics

import psutil

from benchmarks import contenders, sglangs_own
from benchmarks.contenders import HTTP, OFFLINE, OURS, OURS_NEWEST
from benchmarks.load import run_streams
from tests.support.models import CPU_FLAGS
from tests.support.server import ROOT

MEASURE = "tokens/s, scheduler on its own core"
STEP_CPU = "scheduler's CPU per step, 256 streams (ms)"
STEP_FAULTS = "scheduler's page faults per step, 256 streams"
# Streams, and tokens for each.
FOR_SPEED, FOR_STEPS = (128, 64), (256, 24)
TURNS = 3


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
    seconds, steps = {name: [] for name in sides}, {name: [] for name in sides}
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
            seconds[name].append(loads[name](*FOR_SPEED))
        for name in contenders.in_turns(loads, TURNS, "steps"):
            meters[name].write_text("")
            loads[name](*FOR_STEPS)
            steps[name] += _full_steps(meters[name])
    for name in sides:
        cpu, faults = map(statistics.mean, zip(*steps[name], strict=True))
        record(MEASURE, name, FOR_SPEED[0] * FOR_SPEED[1] / statistics.mean(seconds[name]))
        record(STEP_CPU, name, cpu * 1000)
        record(STEP_FAULTS, name, faults)


def _environment(meter):
    return {
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT / "benchmarks" / "step_meter"),
        "STEP_METER": str(meter),
        "SGLANG_DISABLED_MODEL_ARCHS": contenders.other_models(),
    }


def _full_steps(meter):
    """The CPU and the page faults between the starts of two steps that both had every stream."""
    lines = [tuple(map(float, line.split())) for line in meter.read_text().splitlines()]
    return [
        (after[1] - before[1], after[2] - before[2])
        for before, after in itertools.pairwise(lines)
        if before[0] == after[0] == FOR_STEPS[0]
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
