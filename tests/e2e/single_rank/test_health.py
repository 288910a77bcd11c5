import concurrent.futures
import time
from pathlib import Path

from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.e2e.single_rank.conftest import STALL
from tests.support.calls import completes
from tests.support.fair_time import stretched
from tests.support.waiting import holds_until, wait_until


def test_the_ports_open_long_before_the_model_loads(server):
    assert server.ports_opened_after < 2
    assert server.phase_when_ports_opened == "loading"
    assert server.log.count("no accelerator found, so running on the CPU with: --device cpu") == 1


def test_only_the_request_manager_has_torch(server):
    for role, expected in (("supervisor", False), ("worker", False), ("manager", True)):
        assert ("libtorch" in Path(f"/proc/{server.pids(role)[0]}/maps").read_text()) == expected


def test_a_long_chunked_prefill_stays_ready(server):
    signals = server.metric("health_signals_total", kind="requestless")
    began = time.monotonic()
    # Only the last chunk of a prefill makes output.
    with server.fault(step_time=0.2):
        prompt = range(1000, 1200)
        answer = concurrent.futures.ThreadPoolExecutor(1).submit(server.generate, prompt, 1)
        holds_until(lambda: server.check("readiness"), answer.done, 120)
    assert answer.result().prompt_tokens == 200
    assert time.monotonic() - began > 2 * STALL
    assert server.metric("health_signals_total", kind="requestless") > signals


def test_a_silent_decode_stays_ready(server):
    # A scheduler gathers 50 tokens at most.
    with server.fault(step_time=2 * STALL / 50):
        stream = server.stream(tokens=1000, sampling={"stream_interval": 1000})
        next(stream)
        began = time.monotonic()
        holds_until(lambda: server.check("readiness"), lambda: time.monotonic() - began > 2 * STALL)
        assert server.states() == ["busy"]
        stream.cancel()


def test_freezing_an_idle_scheduler_fails_readiness_until_it_resumes(server):
    wait_until(lambda: server.states() == ["idle"])
    with server.frozen("scheduler"):
        wait_until(lambda: server.check("readiness") is False, STALL + 1)
        age = server.metric("scheduler_signal_age_seconds", dp_rank=0)
        wait_until(lambda: server.metric("scheduler_signal_age_seconds", dp_rank=0) > age + 0.5)
        assert not server.stub.HealthCheck(pb.HealthCheckRequest(), timeout=stretched(1)).healthy
        assert server.check("liveness")
        wait_until(lambda: not server.stub.GetLoads(pb.GetLoadsRequest()).loads)
        stream = server.stream()
    wait_until(lambda: server.check("readiness"), 5)
    assert completes(stream)[0].completion_tokens == 4


def test_probes_leave_no_mark_on_sglang(server):
    server.generate()
    assert server.stub.FlushCache(common.FlushCacheRequest(), metadata=server.admin_key).success

    def marks():
        series = (
            "realtime_tokens_total",
            "queue_time_seconds_count",
            "per_stage_req_latency_seconds_count",
        )
        return [server.metric(f"sglang:{n}") for n in series], server.log.count("Prefill batch")

    def probes():
        return server.metric("health_signals_total", kind="request_backed")

    before, first = marks(), probes()
    wait_until(lambda: probes() >= first + 2)
    assert marks() == before
    # A probe's prompt is the token 0.
    assert server.generate([0, 5, 6]).cached_tokens == 0
    assert server.generate([0, 7, 8]).cached_tokens == 1


def test_probes_never_fail_a_flush(server):
    first = server.metric("health_signals_total", kind="request_backed")
    holds_until(
        lambda: (
            server.stub.FlushCache(common.FlushCacheRequest(), metadata=server.admin_key).success
        ),
        lambda: server.metric("health_signals_total", kind="request_backed") >= first + 3,
    )
