"""What the relay costs a stream, and how soon it has one going again."""

import asyncio
import itertools
import multiprocessing
import statistics
import subprocess
import sys
import time

import grpc
import psutil
import uvloop
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from benchmarks.contenders import OURS, in_turns, tiny_model
from benchmarks.load import SERVICE, microseconds_of, prompt, resident_mib
from tests.scripted.server import ScriptedServer
from tests.support.calls import generate_request
from tests.support.fleet import Fleet
from tests.support.relay import Relay
from tests.support.server import ROOT, Server, free_ports

BARE = "bare grpc.aio pass-through"
GAP = "a replica's SIGKILL to the last of 32 streams' next token (s)"
# Streams, their tokens, and a step that lets two cores keep up with one token in a message.
LOADS = ((256, 100, 0.08), (2560, 30, 0.8))


def cpu(streams):
    return f"relay's CPU per message, {streams} streams (us)"


def measure(directory, rounds, record):
    _costs(directory, rounds, record)
    _gaps(directory, rounds, record)


def _costs(directory, rounds, record):
    port = free_ports(1)
    with (
        ScriptedServer(directory, "--no-journal", "--standby", "off", shift=0) as server,
        Relay(directory, [server]) as relay,
        subprocess.Popen(
            [sys.executable, ROOT / "benchmarks" / "bare_relay.py", server.address, str(port)]
        ) as bare,
        multiprocessing.get_context("spawn").Pool(1) as prober,
    ):
        try:
            relayed = f"127.0.0.1:{relay.wait_ready(1).port}"
            sides = {
                OURS: (relayed, relay.family()),
                BARE: (f"127.0.0.1:{port}", [psutil.Process(bare.pid)]),
            }
            probe = (_added_ms, (server.address, relayed, 2))
            record("delay that the relay adds to a call, idle (ms)", OURS, prober.apply(*probe))
            for streams, tokens, step in LOADS:
                server.script(step_time=step, wait=False)
                for name in in_turns(sides, rounds, f"relay, {streams} streams"):
                    address, processes = sides[name]
                    arrivals, cost = microseconds_of(processes, _read, address, streams, tokens)
                    cost /= sum(map(len, arrivals))
                    record(cpu(streams), name, cost)
                    record(
                        f"relay's memory, {streams} streams (MiB)", name, resident_mib(processes)
                    )
                    record(f"cores for 100,000 tokens/s, {streams} streams", name, cost / 10)
                delay = prober.apply_async(_added_ms, (server.address, relayed, tokens * step))
                _read(relayed, streams, tokens)
                record(
                    f"delay that the relay adds to a call, {streams} streams (ms)",
                    OURS,
                    delay.get(),
                )
        finally:
            bare.kill()


def _added_ms(direct, relayed, seconds):
    """The mean over pairs of HealthChecks, which wait in the relay as a token does."""
    times, deadline = {direct: [], relayed: []}, time.monotonic() + seconds
    with grpc.insecure_channel(direct) as one, grpc.insecure_channel(relayed) as other:
        while time.monotonic() < deadline:
            for address, channel in ((direct, one), (relayed, other)):
                time.sleep(0.005)
                began = time.perf_counter()
                channel.unary_unary(f"{SERVICE}/HealthCheck")(b"", timeout=60)
                times[address].append(time.perf_counter() - began)
    return (statistics.mean(times[relayed][1:]) - statistics.mean(times[direct][1:])) * 1000


def _gaps(directory, rounds, record):
    def launch(port):
        flags = (*tiny_model(), "--standby", "off", "--port", port)
        return Server(directory, *flags, port=port, env={"OMP_NUM_THREADS": "1"})

    with Fleet(directory, launch) as fleet:
        fleet.open()
        for number in range(rounds):
            print(f"relay, kills: round {number + 1} of {rounds}", flush=True)
            fleet.mend()
            victim, sibling = fleet.replicas
            # So that it has seen a batch, as a replica in service has.
            _read(sibling.address, 32, 4)
            arrivals = _read(f"127.0.0.1:{fleet.relay.port}", 32, 300, victim)
            # What was on its way at the kill comes first, so a stream's longest wait is the move.
            waits = [max(itertools.pairwise(each), key=lambda p: p[1] - p[0]) for each in arrivals]
            assert all(after > victim.killed_at for _, after in waits)
            record(GAP, OURS, max(after for _, after in waits) - victim.killed_at)
        fleet.relay.wait_count(32 * rounds, "streams_moved_total", cause="lost")


def _read(address, streams, tokens, victim=None):
    """When each stream's messages came. `victim` is killed once all are under way."""
    arrivals = [[] for _ in range(streams)]

    async def one(channel, times):
        request = generate_request(prompt(), tokens, request_id="0" * 45).SerializeToString()
        async for last in channel.unary_stream(f"{SERVICE}/Generate")(request, timeout=600):  # noqa: B007
            times.append(time.monotonic())
        assert pb.GenerateResponse.FromString(last).complete.completion_tokens == tokens

    async def kill():
        while min(map(len, arrivals)) < 100:
            await asyncio.sleep(0.01)
        await asyncio.to_thread(victim.kill_whole)

    async def run():
        async with grpc.aio.insecure_channel(address) as channel:
            await channel.channel_ready()
            reading = [one(channel, times) for times in arrivals]
            await asyncio.gather(*reading, *([kill()] if victim else []))

    uvloop.run(run())
    return arrivals
