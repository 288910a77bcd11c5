"""Mixed requests, slow readers, freezes, kills of every kind and admin calls, at random."""

import argparse
import concurrent.futures
import math
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import grpc
import psutil
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc import calls
from tests.scripted.scheduler import VOCAB_SIZE, expected_tokens
from tests.scripted.server import ScriptedServer
from tests.support.calls import completes, generate_request, streamed_tokens
from tests.support.server import CHANNEL_OPTIONS, ROOT, files_of
from tests.support.waiting import holds_for, holds_until, wait_until

CLIENTS = 24
STALL = 2
# Each set of weights adds one of these to every token.
SHIFTS = range(4)
# The most seconds that a request takes to get there, on a busy machine.
REACHES_A_WORKER = 0.5
# Allocators keep some of what a peak has taken.
MEMORY_SLACK_MIB = 10
IMAGE = {
    "pixel_values": {"data": bytes(1 << 16), "shape": [1 << 14], "dtype": "float32"},
    "mm_placeholders": [{"offset": 0, "length": 1}],
}
KINDS = (
    "plain",
    "plain",
    "whole",
    "samples",
    "logprobs",
    "image",
    "invalid",
    "cancel",
    "abort",
    "deadline",
    "slow",
)


def one_request(stub, rng, kills):
    """Return how it ended, having checked that it was entitled to."""
    kind, count = rng.choice(KINDS), rng.randint(2, 300)
    prompt = [] if kind == "invalid" else [rng.randrange(1000) for _ in range(rng.randint(1, 200))]
    samples = 3 if kind == "samples" else 1
    request = generate_request(
        prompt,
        count,
        request_id=f"{rng.getrandbits(64):x}",
        stream=kind != "whole",
        return_logprob=kind in ("logprobs", "slow"),
        mm_inputs=IMAGE if kind == "image" else None,
        sampling={"n": samples},
    )
    call = stub.Generate(request, timeout=rng.uniform(0.001, 0.3) if kind == "deadline" else 60)
    responses, began_at = [], time.monotonic()
    try:
        for response in call:
            responses.append(response)
            if len(responses) == 1 and kind == "cancel":
                call.cancel()
            elif len(responses) == 1 and kind == "abort":
                stub.Abort(pb.AbortRequest(request_id=request.request_id), timeout=60)
            elif len(responses) == 1 and kind == "slow":
                time.sleep(rng.uniform(0, 1))
        outcome = "OK"
    except grpc.RpcError as error:
        outcome = error.code().name
        call.cancel()
    own = {"invalid": "INVALID_ARGUMENT", "cancel": "CANCELLED", "deadline": "DEADLINE_EXCEEDED"}
    if outcome == "UNAVAILABLE":
        # Only a request that no engine has had may be turned away.
        is_refused = not responses and kills.may_have_refused(began_at, call.details())
        assert is_refused or kills.may_have_hit(stub), (kind, call.details())
        if is_refused:
            time.sleep(0.1)
            return "refused during a restart or a cordon"
    else:
        assert outcome in ("OK", own.get(kind)), (kind, outcome)
    assert {response.request_id for response in responses} <= {request.request_id}
    outputs = [(index, streamed_tokens(responses, index)) for index in range(samples)]
    outputs += [(complete.index, complete.output_ids) for complete in completes(responses)]
    shifts = {
        (token - unshifted) % VOCAB_SIZE
        for index, tokens in outputs
        for token, unshifted in zip(
            tokens, expected_tokens(prompt, len(tokens), index), strict=True
        )
    }
    assert shifts in [set(), *({shift} for shift in SHIFTS)], (kind, shifts)
    if outcome == "OK":
        assert [complete.index for complete in completes(responses)] == list(range(samples))
        for complete in completes(responses):
            may_be_aborted = kind == "abort" or kills.aborted_at > began_at
            is_cut = may_be_aborted and complete.finish_reason == "abort"
            made = complete.completion_tokens if is_cut else count
            assert len(complete.output_ids) == made
            assert kind == "whole" or len(streamed_tokens(responses, complete.index)) == made
    return outcome


class Kills:
    """A connection may fail only if a worker was killed during its life."""

    def __init__(self):
        self.last_at = 0.0
        # When the last kill of an engine came, and when the server was ready again.
        self.outage = (0.0, 0.0)
        # When the last admin call that aborts had returned.
        self.aborted_at = 0.0

    def may_have_refused(self, began_at, details):
        is_for_it = details.startswith(
            ("the engine is restarting", "the request manager is gone", "cordoned")
        )
        return is_for_it and self.outage[0] - REACHES_A_WORKER < began_at < self.outage[1] + 1

    def may_have_hit(self, stub):
        return self.last_at > stub.connected_at - 1


def client(address, rng, kills, done):
    outcomes = Counter()
    while not done.is_set():
        with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
            stub = SglangSchedulerStub(channel)
            stub.connected_at = time.monotonic()
            # Some connections carry many streams at once, as a router's does.
            with concurrent.futures.ThreadPoolExecutor(rng.choice([1, 1, 1, 16])) as pool:
                calls = [
                    pool.submit(one_request, stub, random.Random(rng.random()), kills)
                    for _ in range(16)
                ]
            outcomes.update(call.result() for call in calls)
    return outcomes


ADMIN_CALLS = (
    *("pause", "pause across a kill", "update", "update beside a kill", "cordon"),
    *("adapter", "restart-engine", "log-level"),
)


def one_admin_call(server, rng, kills, call):
    def is_back():
        return server.status().phase == "serving"

    aborts = rng.random() < 0.3
    if aborts:
        kills.aborted_at = math.inf
    if call.endswith(("kill", "cordon", "engine")):
        kills.outage = (time.monotonic(), math.inf)
    if call.startswith("pause"):
        server.admin(calls.Pause("abort" if aborts else rng.choice(["in_place", "retract"])))
        if call.endswith("kill"):
            server.kill()
            wait_until(lambda: server.states() == ["paused"] * 2, 60)
        holds_for(lambda: server.check("liveness") and not server.check("readiness"), rng.random())
        server.admin(calls.Continue())
    elif call.startswith("update"):
        update = calls.UpdateWeights(server.weights(rng.choice(SHIFTS)), abort_all_requests=aborts)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            updating = pool.submit(server.admin, update)
            if call.endswith("kill"):
                time.sleep(rng.random())
                server.kill()
            if error := updating.exception():
                assert isinstance(error, RequestError), error
                assert (call, error.code) == ("update beside a kill", "UNAVAILABLE"), error
    elif call == "cordon":
        server.admin(calls.Cordon(wait=60))
        assert server.status().requests_in_flight == 0
        server.admin(calls.Uncordon())
    elif call == "adapter":
        server.admin(calls.LoadAdapter("soak", "/adapter"))
        server.admin(calls.UnloadAdapter("soak"))
    else:
        server.admin(
            calls.RestartEngine() if call == "restart-engine" else calls.SetLogLevel("info")
        )
    holds_until(
        lambda: server.check("liveness"), lambda: is_back() and server.check("readiness"), 60
    )
    kills.outage = (kills.outage[0], min(kills.outage[1], time.monotonic()))
    kills.aborted_at = min(kills.aborted_at, time.monotonic())


def one_fault(server, rng, kills):
    def healthy():
        return server.check("liveness") and server.check("readiness")

    # Never worker 0, whose memory has to show any leak. The others may all be backing off.
    victims = server.pids("worker")[1:]
    kinds = ["none", "short freeze", "long freeze", "worker kill" if victims else "none"]
    fault = rng.choice([*kinds, rng.choice(["scheduler", "scheduler", "manager"]) + " kill"])
    if rng.random() < 0.4:
        fault = rng.choice(ADMIN_CALLS)
        one_admin_call(server, rng, kills, fault)
    elif fault in ("scheduler kill", "manager kill"):
        role = fault.split()[0]
        kills.outage = (time.monotonic(), math.inf)
        server.kill(role, rng.randrange(2) if role == "scheduler" else 0)
        holds_until(lambda: server.check("liveness"), healthy, 60)
        kills.outage = (kills.outage[0], time.monotonic())
    elif fault == "worker kill":
        kills.last_at = time.monotonic()
        os.kill(rng.choice(victims), signal.SIGKILL)
    elif fault != "none":
        rank = rng.randrange(2)
        with server.frozen("scheduler", rank):
            holds_for(healthy, STALL / 4)
            if fault == "long freeze":
                wait_until(lambda: server.states()[rank] == "stalled", STALL * 0.75 + 1)
                assert (server.check("liveness"), server.check("readiness")) == (True, False)
                assert server.states()[1 - rank] in ("idle", "busy")
        wait_until(healthy, 2)
    holds_for(healthy, rng.uniform(1, 3))
    return fault


def storm(server, seconds, rng):
    done, kills, faults = threading.Event(), Kills(), Counter()
    with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
        clients = [
            pool.submit(client, server.address, random.Random(rng.random()), kills, done)
            for _ in range(CLIENTS)
        ]
        deadline = time.monotonic() + seconds
        try:
            while time.monotonic() < deadline and not any(each.done() for each in clients):
                faults[one_fault(server, rng, kills)] += 1
        finally:
            done.set()
        outcomes = sum((each.result() for each in clients), Counter())
    wait_until(lambda: server.metric("warmup_state", state="done") == 3, 60)
    wait_until(lambda: server.metric("requests_in_flight") == 0 and server.states() == ["idle"] * 2)
    return outcomes, faults


def footprint(server, directory):
    server.wait_standby()
    counts = {"files": len(files_of(server.status().instance_id))}
    memory = {}
    for role in ("supervisor", "manager", "worker"):
        process = psutil.Process(server.pids(role)[0])
        answer = directory / f"tasks-{process.pid}"
        answer.unlink(missing_ok=True)
        process.send_signal(signal.SIGUSR1)
        wait_until(answer.exists)
        counts |= {
            f"{role} tasks": int(answer.read_text()),
            f"{role} descriptors": process.num_fds(),
        }
        memory[role] = round(process.memory_info().rss / 2**20, 1)
    return counts, memory


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=2026)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    flags = ("--workers", 3, "--stall-timeout", STALL, "--vision", "--no-journal")
    flags += ("--engine-restarts", 10_000)
    with tempfile.TemporaryDirectory() as name:
        env = {"PYTHONPATH": f"{ROOT}:{ROOT}/benchmarks/task_count", "SOAK_DIRECTORY": name}
        with ScriptedServer(name, *flags, ranks=2, script={"step_time": 0.002}, env=env) as server:
            server.wait_ready()
            # The first twentieth fills the pools and caches that then stay.
            storm(server, args.seconds / 20, rng)
            counts, memory = footprint(server, Path(name))
            outcomes, faults = storm(server, args.seconds * 19 / 20, rng)
            final_counts, final_memory = footprint(server, Path(name))
            print(f"requests: {dict(outcomes)}\nfaults: {dict(faults)}")
            print(f"before: {counts}, MiB {memory}\nafter:  {final_counts}, MiB {final_memory}")
            assert final_counts == counts
            assert all(final_memory[role] - memory[role] < MEMORY_SLACK_MIB for role in memory)
            print(f"requests continued: {server.metric('requests_resumed_total'):g}")
            assert server.metric("requests_quarantined_total") == 0
            assert "Traceback" not in server.log
    print("the soak passed")


if __name__ == "__main__":
    main()
