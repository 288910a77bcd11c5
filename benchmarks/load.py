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

SERVICE = "/sglang.grpc.scheduler.SglangScheduler"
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


def prompt(length=16):
    """No two share a prefix, so that no contender gains from its cache."""
    number = next(_numbers)
    return [number % 997, number // 997 % 997, *range(length - 2)]


def _all_at_once(address, call, requests):
    """On one connection, as from a router. Returns each call's result, and the seconds for all."""

    async def run():
        async with grpc.aio.insecure_channel(address) as channel:
            await channel.channel_ready()
            began = time.perf_counter()
            results = await asyncio.gather(*(call(channel, *each) for each in requests))
            return results, time.perf_counter() - began

    return uvloop.run(run())


def run_streams(address, streams, tokens, prompt_tokens=16, **fields):
    """`tokens` may be a range, from which the streams take turns. Latencies are medians."""

    async def one(channel, request, count):
        began, first, last = time.perf_counter(), None, None
        async for last in channel.unary_stream(f"{SERVICE}/Generate")(request, timeout=600):  # noqa: B007
            first = first or time.perf_counter()
        ended = time.perf_counter()
        assert pb.GenerateResponse.FromString(last).complete.completion_tokens == count
        return first - began, (ended - first) / max(1, count - 1)

    def request(count):
        ids, name = prompt(prompt_tokens), f"{next(_numbers):09d}"
        return generate_request(ids, count, sampling=SAMPLING, request_id=name, **fields)

    choices = tokens if isinstance(tokens, range) else [tokens]
    counts = list(itertools.islice(itertools.cycle(choices), streams))
    requests = [(request(count).SerializeToString(), count) for count in counts]
    latencies, seconds = _all_at_once(address, one, requests)
    return Run(sum(counts), seconds, *map(statistics.median, zip(*latencies, strict=True)))


def run_embeds(address, count, prompt_tokens):
    async def one(channel, request):
        response = await channel.unary_unary(f"{SERVICE}/Embed")(request, timeout=600)
        assert pb.EmbedResponse.FromString(response).embedding

    def request():
        ids, name = prompt(prompt_tokens), f"{next(_numbers):09d}"
        # Without token types, the incumbent crashes a BERT.
        fields = {"token_type_ids": [0] * len(ids), "sampling_params": SAMPLING}
        return pb.EmbedRequest(request_id=name, tokenized={"input_ids": ids}, **fields)

    _all_at_once(address, one, [(request().SerializeToString(),) for _ in range(count)])


def microseconds_of(processes, load, *args, **kwargs):
    """What the load returns, and the CPU that the processes spent meanwhile."""
    before = cpu_seconds(processes)
    result = load(*args, **kwargs)
    return result, (cpu_seconds(processes) - before) * 1e6


def metered(processes, address, streams, tokens, **fields):
    """The run, and the processes' CPU per token in microseconds."""
    run, cost = microseconds_of(processes, run_streams, address, streams, tokens, **fields)
    return run, cost / run.tokens


def health_check_ms(stub, calls=300, seconds=2.0):
    """The median of back-to-back calls on an open connection."""
    times, deadline = [], time.monotonic() + seconds
    while len(times) < calls and time.monotonic() < deadline:
        began = time.perf_counter()
        stub.HealthCheck(pb.HealthCheckRequest(), timeout=30)
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000
