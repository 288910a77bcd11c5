"""Mixed requests through a relay, while whole replicas are killed, frozen and drained at random."""

import argparse
import concurrent.futures
import contextlib
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from types import SimpleNamespace

import grpc

from benchmarks.load import resident_mib
from benchmarks.soak import MEMORY_SLACK_MIB, Kills, one_request
from tests.scripted.server import ScriptedServer
from tests.support.relay import Relay
from tests.support.server import free_ports
from tests.support.waiting import holds_for, wait_until

CLIENTS, REPLICAS = 24, 3
FAULTS = ("kill", "kill", "kill of two", "worker kill", "engine kill", "drain", "freeze")


def client(relay, rng, done):
    """No fault excuses a failure here, whichever port is asked: a sibling always lives."""

    def abort(*args, **kwargs):
        # Its stream may have ended, which leaves only a lost replica to ask.
        with contextlib.suppress(grpc.RpcError):
            stub.Abort(*args, **kwargs)

    outcomes = Counter()
    while not done.is_set():
        stub = relay.stub(rng.randrange(REPLICAS))
        caller = SimpleNamespace(Generate=stub.Generate, Abort=abort, connected_at=time.monotonic())
        outcomes[one_request(caller, rng, Kills())] += 1
    return outcomes


def one_fault(relay, replicas, launch, rng):
    fault, victims = rng.choice(FAULTS), rng.sample(replicas, 2)
    if fault.startswith("kill"):
        for victim in victims[: 1 + fault.endswith("two")]:
            victim.kill_whole()
    elif fault == "worker kill":
        os.kill(victims[0].pids("worker")[0], signal.SIGKILL)
    elif fault == "engine kill":
        victims[0].kill()
    elif fault == "drain":
        victims[0].process.terminate()
        assert victims[0].wait_exit() == 0
    else:
        with victims[0].frozen_whole():
            wait_until(lambda: relay.metric("replica_state", state="frozen"))
            time.sleep(1)
    for position, server in enumerate(replicas):
        if server.process.poll() is not None:
            server.__exit__(None, None, None)
            assert "Traceback" not in server.log
            replicas[position] = launch(server.port)
    relay.wait_ready(REPLICAS)
    # Long enough for those that have moved to end, since a third loss would end them.
    holds_for(lambda: relay.probe("readiness") == 200, 4)
    return fault


def storm(relay, replicas, launch, seconds, rng):
    done, faults, deadline = threading.Event(), Counter(), time.monotonic() + seconds
    with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
        seeds = [random.Random(rng.random()) for _ in range(CLIENTS)]
        clients = [pool.submit(client, relay, each, done) for each in seeds]
        try:
            while time.monotonic() < deadline and not any(each.done() for each in clients):
                faults[one_fault(relay, replicas, launch, rng)] += 1
        finally:
            done.set()
        outcomes = sum((each.result() for each in clients), Counter())
    wait_until(lambda: relay.metric("streams") == relay.metric("kept_bytes") == 0)
    wait_until(lambda: not any(server.status().requests_in_flight for server in replicas))
    return outcomes, faults


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak_relay", description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=2026)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    flags = ("--vision", "--no-journal", "--drain-timeout", 0.2, "--engine-restarts", 10_000)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as running:

        def launch(port):
            options = {"port": port, "shift": 0, "script": {"step_time": 0.004}}
            return running.enter_context(ScriptedServer(name, *flags, "--port", port, **options))

        replicas = [launch(free_ports()) for _ in range(REPLICAS)]
        relay = running.enter_context(Relay(name, replicas, "--workers", 2, "--freeze-timeout", 3))
        for position in range(REPLICAS):
            relay.wait_ready(REPLICAS).channel(position)
        storm(relay, replicas, launch, args.seconds / 10, rng)
        memory = resident_mib(relay.family())
        outcomes, faults = storm(relay, replicas, launch, args.seconds * 9 / 10, rng)
        growth = resident_mib(relay.family()) - memory
        causes = ("lost", "frozen", "drain", "restart", "refused")
        moved = {each: int(relay.metric("streams_moved_total", cause=each)) for each in causes}
        print(f"requests: {dict(outcomes)}\nfaults: {dict(faults)}\nmoved: {moved}")
        print(f"the relay's processes grew by {growth:.1f} MiB")
        assert moved["lost"] > 0
        assert relay.metric("streams_lost_total") == relay.metric("carrier_restarts_total") == 0
        assert growth < MEMORY_SLACK_MIB
    print("the relay's soak passed")


if __name__ == "__main__":
    main()
