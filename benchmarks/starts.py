"""From the command to ready, and from a SIGKILL to the next token, on distilgpt2."""

import os
import signal
import time

import psutil

from benchmarks import contenders
from benchmarks.contenders import OURS, PYTHON
from benchmarks.load import run_streams
from tests.support.models import distilgpt2
from tests.support.readers import Reader
from tests.support.waiting import wait_until

START, RECOVERY = "command to ready (s)", "SIGKILL to the next token (s)"
MOST_ROUNDS = 3


def measure(directory, rounds, record):
    flags = ("--model-path", distilgpt2())
    # An environment's first start compiles its bytecode.
    for name in (OURS, PYTHON):
        if not (stamp := contenders.bin_of(name) / "has-started").exists():
            with contenders.running(name, directory, *flags):
                stamp.touch()
    for name in contenders.in_turns((OURS, PYTHON), min(rounds, MOST_ROUNDS), "start"):
        with contenders.running(name, directory, *flags) as server:
            # The same warm-up for both: one short request.
            record(START, name, server.seconds_to_ready + run_streams(server.address, 1, 4).seconds)
            assert "starts anew" not in server.log
    with contenders.running(OURS, directory, *flags, "--standby", "on", warms=True) as server:
        for _ in range(min(rounds, MOST_ROUNDS)):
            _one_recovery(server.wait_standby(), record)


def _one_recovery(server, record):
    (standby,) = map(psutil.Process, server.pids("standby"))
    private = sum(each.memory_full_info().uss for each in (standby, *standby.children(True)))
    record("standby memory, private (MiB)", OURS, private / 2**20)
    record(RECOVERY, OURS, seconds_to_recover(server))


def seconds_to_recover(server):
    (scheduler,) = server.pids("scheduler")
    reader = Reader(server.stream(tokens=1000))
    wait_until(lambda: reader.responses)
    killed_at = time.monotonic()
    os.kill(scheduler, signal.SIGKILL)
    wait_until(lambda: server.metric("requests_held"))
    had = len(reader.responses)
    wait_until(lambda: len(reader.responses) > had, 120)
    seconds = time.monotonic() - killed_at
    reader.call.cancel()
    return seconds
