"""One passing exception among many streams, on a real scheduler: what the trials cost them."""

import asyncio
import time

import grpc
import uvloop
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from benchmarks.contenders import OURS
from benchmarks.load import SERVICE, prompt
from tests.support.calls import generate_request
from tests.support.faults import FaultyServer, steps_of_trials
from tests.support.models import tiny_gpt2

STREAMS = (256, 2560)
TOKENS = 24


def steps(streams):
    return f"steps of trials for each suspect, {streams} streams"


def measure(directory, rounds, record):
    """Once each: the count of steps does not vary, and the larger takes minutes."""
    flags = ("--model-path", tiny_gpt2(), "--max-total-tokens", 64 * max(STREAMS))
    with FaultyServer(directory, *flags, "--max-running-requests", max(STREAMS)) as server:
        for streams in STREAMS:
            print(f"trials: {streams} streams", flush=True)
            listed = directory / f"batches-{streams}"
            server.wait_ready().wait_standby()
            seconds = uvloop.run(_through_an_exception(server, streams, listed))
            count, suspects = steps_of_trials(listed)
            record(steps(streams), OURS, count / suspects)
            record(f"suspects, {streams} streams", OURS, suspects)
            record(
                f"exception to the last stream's next token, {streams} streams (s)", OURS, seconds
            )
            assert server.metric("requests_quarantined_total") == 0


async def _through_an_exception(server, streams, listed):
    """Every stream must end whole. Returns the seconds until the last of them went on."""
    arrivals = [[] for _ in range(streams)]

    async def read(channel, times):
        request = generate_request(prompt(), TOKENS).SerializeToString()
        async for last in channel.unary_stream(f"{SERVICE}/Generate")(request):  # noqa: B007
            times.append(time.monotonic())
        assert pb.GenerateResponse.FromString(last).complete.completion_tokens == TOKENS

    async def until(condition):
        while not await asyncio.to_thread(condition):
            await asyncio.sleep(0.02)

    restarts = server.status().recovery.restarts
    # Until all have come, so that all are in the batch that fails.
    server.inject(blocks=True)
    async with grpc.aio.insecure_channel(server.address) as channel:
        reading = asyncio.gather(*(read(channel, times) for times in arrivals))
        await until(lambda: server.status().requests_in_flight == streams)
        server.inject(step_time=0.05)
        await until(lambda: min(map(len, arrivals)) >= 3)
        server.inject(raises="a passing exception")
        await until(lambda: server.status().recovery.restarts > restarts)
        failed_at = time.monotonic()
        server.inject(lists_batches_in=str(listed))
        await until(lambda: server.status().recovery.step == "loading")
        had = list(map(len, arrivals))
        await reading
    return max(times[count] for times, count in zip(arrivals, had, strict=True)) - failed_at
