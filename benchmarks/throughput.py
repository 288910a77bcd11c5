"""How much of the engine's own throughput reaches a client, with the scheduler alone on a core."""

import contextlib
import json
import os
import subprocess

import psutil

from benchmarks import contenders
from benchmarks.contenders import OFFLINE, OURS
from benchmarks.load import prompt, run_streams
from tests.support.models import CPU_FLAGS
from tests.support.server import ROOT

MEASURE = "tokens/s, scheduler on its own core"
STREAMS, TOKENS = 128, 64
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def measure(directory, rounds, record):
    cores = sorted(os.sched_getaffinity(0))
    with (
        contenders.running(OURS, directory, *contenders.tiny_model(), env=ONE_THREAD) as server,
        _offline_engine(directory) as engine,
    ):
        runs = {
            OURS: lambda: run_streams(server.address, STREAMS, TOKENS).seconds,
            OFFLINE: lambda: _ask(engine, [[prompt() for _ in range(STREAMS)], TOKENS]),
        }
        everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
        for run in runs.values():
            run()
        try:
            for process in everyone:
                _pin(process, cores[:1] if contenders.is_scheduler(process) else cores[1:])
            for name in contenders.in_turns(runs, 2 * rounds, "throughput"):
                record(MEASURE, name, STREAMS * TOKENS / runs[name]())
        finally:
            _pin(psutil.Process(), cores)


def _pin(process, cores):
    for thread in process.threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


@contextlib.contextmanager
def _offline_engine(directory):
    print(f"starting: {OFFLINE}", flush=True)
    command = [contenders.bin_of(OURS) / "python", "-P", ROOT / "benchmarks" / "offline_engine.py"]
    command += map(str, (*CPU_FLAGS, *contenders.tiny_model()))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        (directory / "offline.log").open("w") as log,
        subprocess.Popen(command, stderr=log, env=os.environ | ONE_THREAD, **pipes) as engine,
    ):
        assert _result(engine) == "ready", (directory / "offline.log").read_text()[-4000:]
        yield engine


def _ask(engine, question):
    print(json.dumps(question), file=engine.stdin, flush=True)
    return float(_result(engine))


def _result(engine):
    return next((line.split()[1] for line in engine.stdout if line.startswith("result: ")), None)
