"""Puts load on a server, and meters its processes."""

import asyncio
import itertools
import statistics
import time
from dataclasses import dataclass

import grpc
import uvloop
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.calls import generate_request

GENERATE = "/sglang.grpc.scheduler.SglangScheduler/Generate"
# The incumbent passes proto3's zeros on to the scheduler.
SAMPLING = {"top_p": 1, "top_k": -1, "repetition_penalty": 1, "n": 1}
_numbers = itertools.count()


@dataclass
class Run:
    tokens: int
    seconds: float
    first_token: float
    inter_token: float


def cpu_seconds(processes):
    # Each process's own CPU clock: /proc counts in steps of 10 ms.
    return sum(time.clock_gettime((~process.pid << 3) | 2) for process in processes)


def resident_mib(processes):
    return sum(process.memory_info().rss for process in processes) / 2**20


def run_streams(address, streams, tokens):
    """All at once on one connection, as from a router. Latencies are medians over streams."""

    async def one(generate):
        number = next(_numbers)
        # No two prompts share a prefix, so that no contender gains from its cache.
        prompt = [number % 997, number // 997 % 997, *range(14)]
        request = generate_request(prompt, tokens, sampling=SAMPLING, request_id=f"{number:09d}")
        began, first, last = time.perf_counter(), None, None
        async for last in generate(request.SerializeToString(), timeout=600):  # noqa: B007
            first = first or time.perf_counter()
        ended = time.perf_counter()
        assert pb.GenerateResponse.FromString(last).complete.completion_tokens == tokens
        return first - began, (ended - first) / (tokens - 1)

    async def run():
        async with grpc.aio.insecure_channel(address) as channel:
            await channel.channel_ready()
            began = time.perf_counter()
            latencies = await asyncio.gather(
                *(one(channel.unary_stream(GENERATE)) for _ in range(streams))
            )
            seconds = time.perf_counter() - began
        return Run(streams * tokens, seconds, *map(statistics.median, zip(*latencies, strict=True)))

    return uvloop.run(run())


def metered(processes, address, streams, tokens):
    """The run, and the processes' CPU per token in microseconds."""
    before = cpu_seconds(processes)
    run = run_streams(address, streams, tokens)
    return run, (cpu_seconds(processes) - before) / run.tokens * 1e6


def health_check_ms(stub, calls=300, seconds=2.0):
    """The median of back-to-back calls on an open connection."""
    times, deadline = [], time.monotonic() + seconds
    while len(times) < calls and time.monotonic() < deadline:
        began = time.perf_counter()
        stub.HealthCheck(pb.HealthCheckRequest(), timeout=30)
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000
