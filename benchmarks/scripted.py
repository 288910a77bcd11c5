"""Rates that a CPU model cannot reach, on the scripted scheduler."""

import multiprocessing
import statistics
import time
import tracemalloc

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.contenders import OURS
from benchmarks.load import metered, resident_mib, run_streams
from smg_grpc_servicer.worker.requests.kept import Kept
from smg_grpc_servicer.worker.validation import Revalidator
from tests.scripted.engine import scripted_facts
from tests.scripted.server import ScriptedServer
from tests.support.calls import generate_request
from tests.support.server import CHANNEL_OPTIONS, run_cli

SHAPES = ((256, 1000), (2560, 1000), (256, 10_000))
PROBING_SECONDS = 10
TENSOR_BYTES = 100_000_000
LARGE_IMAGE = {
    "pixel_values": {"data": bytes(TENSOR_BYTES), "shape": [TENSOR_BYTES // 4], "dtype": "float32"},
    "mm_placeholders": [{"offset": 0, "length": 1}],
}
HELD = "bytes kept for recovery, per byte of request"


def flat_out(streams, tokens):
    return f"CPU per token, flat out, {streams} x {tokens} (us)"


def measure(directory, rounds, record):
    record(HELD, OURS, _kept_per_byte())
    with ScriptedServer(directory, "--no-journal", "--vision") as server:
        server.wait_ready().wait_standby()
        roles = {
            role: psutil.Process(server.pids(role)[0])
            for role in ("supervisor", "worker", "manager")
        }
        run_streams(server.address, 256, 100)
        for number in range(rounds):
            print(f"scripted scheduler: round {number + 1} of {rounds}", flush=True)
            for shape in SHAPES:
                run, cost = metered(roles.values(), server.address, *shape)
                record(flat_out(*shape), OURS, cost)
                if shape == SHAPES[0]:
                    record("tokens/s, flat out", OURS, run.tokens / run.seconds)
            began = time.perf_counter()
            assert run_cli("probe", server.health_address).returncode == 0
            record("probe command (ms)", OURS, (time.perf_counter() - began) * 1000)
        record("worker memory after 2560 streams (MiB)", OURS, resident_mib([roles["worker"]]))

        loads = {
            "saturated": lambda: run_streams(server.address, 256, 1000),
            "100 MB tensors": lambda: server.generate(mm_inputs=LARGE_IMAGE),
        }
        for name, load in loads.items():
            times = _checks_during(server.health_address, load)
            record(f"Check p99, {name} (ms)", OURS, statistics.quantiles(times, n=100)[-1] * 1000)
            record(f"Check maximum, {name} (ms)", OURS, max(times) * 1000)
        time.sleep(1)  # An idle worker gives memory back.
        record("worker memory after 100 MB tensors (MiB)", OURS, resident_mib([roles["worker"]]))


def _kept_per_byte():
    """For a 1,000-token prompt and its text, as from the router, against its size on the wire."""
    request = generate_request(range(100_000, 101_000), 128, request_id="0" * 32)
    request.tokenized.original_text = "word" * 1000
    copies = [type(request).FromString(request.SerializeToString()) for _ in range(1000)]
    facts = scripted_facts(vocab_size=150_000)
    validate = Revalidator(facts, 1 << 20)
    work = validate(request.SerializeToString())
    tracemalloc.start()
    kept = [Kept(each, work, facts, validate) for each in copies]
    size = tracemalloc.get_traced_memory()[0] / len(kept)
    tracemalloc.stop()
    return size / request.ByteSize()


def _checks_during(address, load):
    # In a process of its own, or it would wait for the load's interpreter lock.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(_check, (address,))
        checks = pool.apply_async(_check_repeatedly, (address,))
        while not checks.ready():
            load()
        return checks.get()


def _check(address):
    """As a kubelet does it: a new connection, and 1 s however busy the machine is."""
    with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        request = health_pb2.HealthCheckRequest(service="readiness")
        response = health_pb2_grpc.HealthStub(channel).Check(request, timeout=1)
    assert response.status == health_pb2.HealthCheckResponse.SERVING


def _check_repeatedly(address):
    times, deadline = [], time.monotonic() + PROBING_SECONDS
    while time.monotonic() < deadline:
        began = time.perf_counter()
        _check(address)
        times.append(time.perf_counter() - began)
        time.sleep(0.01)
    return times
