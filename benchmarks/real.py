"""Ours beside the baselines, on a real scheduler."""

import concurrent.futures
import contextlib
import time

import psutil

from benchmarks import contenders
from benchmarks.contenders import FLOOR, OURS, OURS_NEWEST, PYTHON, RUST
from benchmarks.load import (
    cpu_seconds,
    health_check_ms,
    metered,
    microseconds_of,
    resident_mib,
    run_streams,
)

IDLE_SECONDS = 10


def measure(directory, rounds, record):
    with contextlib.ExitStack() as stack:
        servers = {}
        # All stay up, so that rounds can alternate. An idle one sleeps.
        for name in (OURS, PYTHON, RUST, FLOOR, OURS_NEWEST):
            server = contenders.running(name, directory, *contenders.tiny_model())
            servers[name] = stack.enter_context(server)
            run_streams(servers[name].address, 128, 16)
        for name in contenders.in_turns(servers, rounds, "real scheduler"):
            _one_round(name, servers[name], record)
        _our_own(servers[OURS], record)


def _one_round(name, server, record):
    processes = server.front_end()
    many, cost = metered(processes, server.address, 128, 128)
    record("CPU per token (us)", name, cost)
    record("HealthCheck, idle (ms)", name, health_check_ms(server.stub))
    record("front-end memory (MiB)", name, resident_mib(processes))
    _, cost = microseconds_of(processes, run_streams, server.address, 256, range(1, 9), 1000)
    record("CPU per short request (us)", name, cost / 256)
    if name == FLOOR:
        return
    top_5 = {"return_logprob": True, "top_logprobs_num": 5}
    _, cost = metered(processes, server.address, 128, 32, **top_5)
    record("CPU per token with top-5 logprobs (us)", name, cost)
    record("tokens/s, 128 streams", name, many.tokens / many.seconds)
    record("inter-token, 128 streams (ms)", name, many.inter_token * 1000)
    # A burst's first tokens vary twofold with how the scheduler happens to batch it.
    for run in [many, *(run_streams(server.address, 128, 8) for _ in range(5))]:
        record("first token, 128 streams (ms)", name, run.first_token * 1000)
    for run in [run_streams(server.address, 1, 64) for _ in range(5)]:
        record("first token, 1 stream (ms)", name, run.first_token * 1000)
        record("inter-token, 1 stream (ms)", name, run.inter_token * 1000)


def _our_own(server, record):
    for role in ("supervisor", "worker", "manager"):
        record(f"{role} memory (MiB)", OURS, resident_mib(map(psutil.Process, server.pids(role))))
    processes = server.front_end()
    before = cpu_seconds(processes)
    time.sleep(IDLE_SECONDS)
    record("idle CPU (% of a core)", OURS, (cpu_seconds(processes) - before) / IDLE_SECONDS * 100)
    with concurrent.futures.ThreadPoolExecutor(1) as background:
        load = background.submit(run_streams, server.address, 128, 128)
        while not load.done():
            record("HealthCheck, busy (ms)", OURS, health_check_ms(server.stub))
        load.result()
    with server.frozen("scheduler"):
        while server.is_healthy():
            time.sleep(0.2)
        record("HealthCheck, frozen (ms)", OURS, health_check_ms(server.stub))
