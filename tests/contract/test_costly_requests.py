"""Requests and clients that would take the worker's time, memory or places from the others."""

import re
from pathlib import Path

import psutil
import pytest
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from tests.contract.conftest import SMALL_WINDOW
from tests.contract.test_requests import IMAGE
from tests.support.calls import completes, failure, generate_request, outcome
from tests.support.fair_time import fair_time
from tests.support.waiting import wait_until

MIB = 1 << 20
SIZE = 250 * MIB


def field(number, content):
    length, size = bytearray(), len(content)
    while size > 0x7F:
        length.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + content


HUGE = {
    "input_ids": lambda size: field(2, field(2, b"\x01" * size)),
    "empty stops": lambda size: field(4, field(9, b"") * (size // 2)),
    "empty image ranges": lambda size: field(3, field(11, b"") * (size // 2)),
}


def peak_memory(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def refuse(server, payload):
    """The refusal, and the worker's CPU time and growth of peak memory for it."""
    worker = psutil.Process(server.pids("worker")[0])
    generate = server.channel.unary_stream("/sglang.grpc.scheduler.SglangScheduler/Generate")
    memory, cpu = peak_memory(worker.pid), sum(worker.cpu_times()[:2])
    code, details = failure(generate, payload)
    return code, details, sum(worker.cpu_times()[:2]) - cpu, peak_memory(worker.pid) - memory


def test_a_huge_request_to_a_text_model_is_refused_unread(start):
    server = start(ready=False, markers=["loading"])
    # A client that connected while the model was loading.
    wait_until(lambda: failure(server.stream) == ("UNAVAILABLE", "the model is loading"))
    server.finish_loading()
    server.wait_ready()
    for kind in ("input_ids", "empty stops"):
        code, _, cpu, memory = refuse(server, HUGE[kind](SIZE))
        assert (code, cpu < 0.5, memory < 2 * SIZE) == ("RESOURCE_EXHAUSTED", True, True)


@pytest.mark.parametrize("flags", [(), ("--vision",)])
def test_a_large_request_is_refused_unparsed(start, flags):
    server = start(*flags)
    for build in HUGE.values():
        code, details, cpu, _ = refuse(server, build(30 * MIB))
        assert (code, "besides its tensors and images" in details) == ("INVALID_ARGUMENT", True)
        assert cpu < 0.5


@pytest.mark.parametrize(("restarts", "copies"), [(0, 0), (3, 1)])
def test_a_stream_holds_its_requests_bytes_only_for_a_restart(start, restarts, copies):
    server = start("--vision", "--engine-restarts", restarts, script={"step_time": 0.01})
    worker = psutil.Process(server.pids("worker")[0])
    before = worker.memory_info().rss
    image = IMAGE | {
        "pixel_values": {"data": bytes(32 * MIB), "shape": [8 * MIB], "dtype": "float32"}
    }
    streams = []
    for _ in range(16):
        streams.append(server.stream(tokens=50_000, mm_inputs=image))
        next(streams[-1])
    wait_until(lambda: worker.memory_info().rss - before < (16 * copies + 3) * 32 * MIB, 5)


def test_pixels_count_once_in_shared_memory_and_for_each_sample_inline(start):
    image = IMAGE | {"pixel_values": {"data": bytes(4 * MIB), "shape": [MIB], "dtype": "float32"}}
    many = {"mm_inputs": image, "sampling": {"n": 128}}
    assert len(completes(start("--vision").stream(**many))) == 128
    code, details = failure(start("--vision", "--image-transport", "inline").stream, **many)
    assert (code, "n of 128 repeats" in details) == ("INVALID_ARGUMENT", True)


def test_a_refused_request_leaves_no_segment(start):
    server = start("--vision")
    extra = {"data": bytes(4 * MIB), "shape": [MIB], "dtype": "float32"}
    image = IMAGE | {"model_specific_tensors": {"extra": extra}}
    assert failure(server.stream, mm_inputs=image, sampling={"n": 128})[0] == "INVALID_ARGUMENT"
    assert not list(Path("/dev/shm").glob(f"smg_image_{server.status().instance_id}_*"))


def test_a_client_that_never_reads_gives_up_its_places_to_others(start):
    server = start("--max-inflight-requests", 2)
    deaf = SglangSchedulerStub(server.connect(options=SMALL_WINDOW))
    unread = [deaf.Generate(generate_request(tokens=5000)) for _ in range(2)]
    wait_until(lambda: len(server.client_requests("end")) == 2)
    finished_at = fair_time()

    wait_until(lambda: outcome(server.stream()) == "OK", 5)
    assert fair_time() - finished_at < 3
    # Only as many are ended as make room.
    assert sorted(map(outcome, unread)) == ["OK", "RESOURCE_EXHAUSTED"]
