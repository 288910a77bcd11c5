"""What each of a worker's tricks saves: the same load with only that one turned off."""

import os
import signal
import time

import psutil

from benchmarks import contenders
from benchmarks.contenders import OURS, OURS_NEWEST
from benchmarks.load import metered, resident_mib, run_streams
from benchmarks.scripted import LARGE_IMAGE
from tests.scripted.server import ScriptedServer
from tests.support.server import ROOT
from tests.support.waiting import wait_until

CPU, MEMORY = "CPU per token, tricks (us)", "worker memory after large requests (MiB)"
TRICKS = ("corks", "the eager writer", "SCHED_BATCH")
SEARCH = f"{ROOT}/benchmarks/without:{ROOT}"


def measure(directory, rounds, record):
    order = directory / "without"
    env = {"PYTHONPATH": SEARCH, "WITHOUT": str(order)}
    with contenders.running(OURS_NEWEST, directory, *contenders.tiny_model(), env=env) as server:
        run_streams(server.address, 128, 16)
        for trick in contenders.in_turns(("", *TRICKS), 2 * rounds, "tricks"):
            order.write_text(trick)
            os.kill(server.pids("worker")[0], signal.SIGUSR1)
            wait_until(lambda: not order.exists())
            _, cost = metered(server.front_end(), server.address, 128, 64)
            record(CPU, f"without {trick}" if trick else OURS, cost)
    for name, switch in ((OURS, ""), ("without heap trims", "1")):
        env = {"PYTHONPATH": SEARCH, "WITHOUT_TRIMS": switch}
        with ScriptedServer(directory, "--no-journal", "--vision", env=env) as server:
            server.wait_ready()
            for _ in range(rounds):
                server.generate(mm_inputs=LARGE_IMAGE)
            time.sleep(1)  # An idle worker gives memory back.
            record(MEMORY, name, resident_mib(map(psutil.Process, server.pids("worker"))))
