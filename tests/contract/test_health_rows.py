"""Slow is told from stuck, by real processes in front of scripted schedulers."""

import time

import pytest
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.contract.conftest import HANG, NO_RESTARTS, OPEN_ADMIN, SHORT_TIMEOUTS, STALL
from tests.scripted.scheduler import PREFILL_CHUNK, expected_tokens
from tests.support.calls import completes, failure
from tests.support.fair_time import fair_time
from tests.support.readers import in_background
from tests.support.waiting import holds_for, holds_until, wait_until


def live_and_ready(server):
    return lambda: server.check("liveness") and server.check("readiness")


@pytest.mark.parametrize(
    "request_fields",
    [
        {"tokens": 12},
        {"tokens": 12, "stream": False},
        {"tokens": 1, "prompt": [1] * PREFILL_CHUNK * 12},
    ],
    ids=["slow stream", "slow and silent decode", "long prefill"],
)
def test_slow_work_stays_ready(start, request_fields):
    server = start(*SHORT_TIMEOUTS)
    server.script(step_time=0.2)
    began = time.monotonic()
    answer = in_background(server.generate, **request_fields)
    holds_until(live_and_ready(server), answer.done)
    assert answer.result().finish_reason == "length"
    assert time.monotonic() - began > 2 * STALL


def test_a_full_queue_stays_ready_and_refuses_with_a_retryable_status(start):
    server = start(*SHORT_TIMEOUTS)
    server.script(step_time=0.1, max_running=1, max_queued=2)
    taken = []
    for count in (1, 2, 3):
        taken.append(in_background(server.generate, tokens=8))
        wait_until(lambda count=count: len(server.client_requests()) == count)
    assert failure(server.stream) == ("RESOURCE_EXHAUSTED", "The request queue is full.")
    holds_until(live_and_ready(server), lambda: all(answer.done() for answer in taken))
    assert [answer.result().completion_tokens for answer in taken] == [8, 8, 8]


def test_a_blocked_step_fails_readiness_only_and_the_request_completes(start):
    server = start("--stall-timeout", STALL)
    server.script(blocked=True)
    stream = server.stream([5], 3)
    alive = lambda: server.check("liveness") and server.check("")  # noqa: E731
    holds_until(alive, lambda: server.check("readiness") is False)
    server.script(blocked=False)
    holds_until(alive, lambda: server.check("readiness"))
    assert list(completes(stream)[0].output_ids) == expected_tokens([5], 3)
    wait_until(lambda: "readiness passes again" in server.log)
    assert server.log.count("rank 0 is stalled: no progress") == 2, "the rank, and readiness"


@pytest.mark.timed
def test_one_frozen_rank_is_named_while_the_other_streams(start):
    server = start(*NO_RESTARTS, *SHORT_TIMEOUTS, ranks=2, script={"step_time": 0.01})
    stream = server.stream(tokens=50_000, data_parallel_rank=0)
    with server.frozen("scheduler", 1):
        wait_until(lambda: server.check("readiness", server.address) is False, STALL + 1)
        answer = server.stub.HealthCheck(pb.HealthCheckRequest())
        assert (answer.healthy, answer.message[:17]) == (False, "rank 1 is stalled")
        assert server.states() == ["busy", "stalled"]
        assert server.metric("scheduler_state", dp_rank=1, state="stalled") == 1
        assert server.check("liveness")
        wait_until(lambda: server.check("liveness") is False, HANG)
        assert server.check("") is False
        assert next(stream).chunk.token_ids
        wait_until(lambda: "stack of scheduler dp1" in server.log)
        assert "scheduler.py" in server.log.partition("stack of scheduler dp1")[2]
        assert server.log.count("one probe unanswered") == 1
        assert "1 requests pending" in server.log


def test_clients_cannot_make_a_frozen_rank_look_better(start):
    server = start(*NO_RESTARTS, *SHORT_TIMEOUTS)
    with server.frozen("scheduler"):
        probes_before = len(server.probes())
        wait_until(lambda: server.check("readiness", server.address) is False)

        def pester():
            assert failure(server.stream, timeout=0.05)[0] in ("DEADLINE_EXCEEDED", "UNAVAILABLE")
            server.stub.Abort(pb.AbortRequest(request_id="gone"))
            failure(server.stub.FlushCache, common.FlushCacheRequest(), timeout=0.01)
            return not any(
                server.stub.HealthCheck(pb.HealthCheckRequest()).healthy for _ in range(50)
            )

        holds_until(pester, lambda: server.check("liveness", server.address) is False)
        assert failure(server.stream)[0] == "UNAVAILABLE"
        wait_until(lambda: server.metric("requests_in_flight") == 0)
    wait_until(lambda: server.check("readiness"))
    wait_until(lambda: len(server.client_requests("end")) == len(server.client_requests()))
    queued_while_frozen = server.journal()[
        : server.journal().index(server.client_requests("abort")[-1])
    ]
    probes = [entry for entry in queued_while_frozen if entry in server.probes()]
    assert len(probes) == probes_before + 1
    assert len(server.client_requests("abort")) == len(server.client_requests()) > 0


def test_a_queue_that_is_never_admitted_is_named(start):
    server = start(*SHORT_TIMEOUTS)
    server.script(step_time=0.05)
    running = server.stream(tokens=5)
    next(running)
    server.script(admits=False)
    stuck = server.stream()
    wait_until(lambda: "never admitted" in server.reason("readiness"))
    acknowledged = server.metric("health_signals_total", kind="requestless")
    holds_until(
        lambda: server.check("readiness") is False,
        lambda: server.metric("health_signals_total", kind="requestless") > acknowledged + 1,
    )
    server.script(admits=True)
    assert completes(stuck)


def test_waiting_on_a_peer_is_no_stall(start):
    server = start(*SHORT_TIMEOUTS)
    server.script(waits_on_peer=True)
    stream = server.stream()
    wait_until(lambda: server.states() == ["waiting_on_peer"])
    holds_for(live_and_ready(server), HANG + 0.5)
    with server.frozen("scheduler"):
        wait_until(lambda: server.states() == ["stalled"])
    stream.cancel()


def test_failing_probes_fail_readiness_and_failing_requests_do_not(start):
    server = start("--stall-timeout", STALL)
    server.script(fail_prefix="r")

    def send_bad_requests():
        assert failure(server.stream, prompt=[])[0] == "INVALID_ARGUMENT"
        assert failure(server.stream)[0] == "INTERNAL"
        return server.check("readiness")

    holds_for(send_bad_requests, 2.5 * STALL)
    server.script(fail_prefix="HEALTH_CHECK")
    wait_until(lambda: "probes fail (scripted failure)" in server.reason("readiness"))
    holds_for(lambda: server.check("readiness") is False, STALL)
    server.script(fail_prefix=None)
    wait_until(lambda: server.check("readiness"))


def test_a_control_call_is_maintenance_until_its_budget_ends(start):
    budget = HANG + 1
    server = start(*NO_RESTARTS, *OPEN_ADMIN, *SHORT_TIMEOUTS, "--control-timeout", budget)
    server.script(control_blocked=True)
    began = time.monotonic()
    call = server.stub.StopProfile.future(common.StopProfileRequest())
    wait_until(lambda: server.states() == ["maintenance"])
    holds_until(live_and_ready(server), lambda: time.monotonic() - began > HANG + 0.5)
    assert call.exception().code().name == "DEADLINE_EXCEEDED"
    wait_until(lambda: "StopProfile overran its budget" in server.reason("liveness"))


def test_a_control_call_that_returns_leaves_the_rank_ready(start):
    server = start(*OPEN_ADMIN, *SHORT_TIMEOUTS)
    server.script(control_blocked=True)
    call = server.stub.StopProfile.future(common.StopProfileRequest())
    holds_for(live_and_ready(server), 2 * STALL)
    server.script(control_blocked=False)
    assert call.result().success
    holds_for(live_and_ready(server), STALL)


def test_a_running_probe_does_not_fail_a_flush(start):
    server = start("--stall-timeout", 2)
    server.script(admits=False)
    probes = len(server.probes())
    wait_until(lambda: len(server.probes()) > probes)
    flush = server.stub.FlushCache.future(common.FlushCacheRequest())
    wait_until(lambda: server.journal("control"))
    server.script(admits=True)
    assert flush.result().success


@pytest.mark.parametrize("role", ["supervisor", "manager", "worker"])
def test_no_port_says_ready_while_one_of_ours_is_frozen(start, role):
    server = start("--stall-timeout", STALL)

    def says_ready():
        return server.check("readiness") or server.check("readiness", server.address)

    with server.frozen(role):
        wait_until(lambda: not says_ready(), STALL + 3)
        if role != "worker":
            answer = server.stub.HealthCheck(pb.HealthCheckRequest())
            assert not answer.healthy
            assert f"{role} has been silent" in answer.message
    wait_until(lambda: server.check("readiness") and server.check("readiness", server.address))
    assert server.generate().completion_tokens == 4


def test_probes_leave_no_mark(start):
    server = start(*NO_RESTARTS, "--stall-timeout", 0.4, ranks=2)
    log = server.log
    for turn in range(1, 5):
        wait_until(lambda turn=turn: len(server.probes(rank=1)) >= turn)
        server.generate(tokens=1)
        server.scrape()
    assert [request["rank"] for request in server.client_requests()] == [0, 1, 0, 1]
    wait_until(lambda: server.metric("e2e_request_latency_seconds_count") == 4)
    assert server.metric("tokens_total", kind="generated") == 4
    assert server.metric("tokens_total", kind="prompt") == 12
    assert server.log == log


@pytest.mark.timed
def test_flushes_that_are_retried_do_not_hide_a_wedged_queue(start):
    server = start(*NO_RESTARTS, *SHORT_TIMEOUTS)
    server.script(admits=False)
    stuck, began = server.stream(), fair_time()
    wait_until(server.client_requests)

    def flush_is_refused():
        flushed = server.stub.FlushCache(common.FlushCacheRequest(timeout_s=0.3)).success
        # At `hung` the queue is released, and so no longer in the way.
        return not flushed or server.check("liveness") is False

    holds_until(flush_is_refused, lambda: server.check("readiness") is False, STALL + 1)
    holds_until(flush_is_refused, lambda: server.check("liveness") is False, HANG)
    assert fair_time() - began < HANG + 1.5
    stuck.cancel()


@pytest.mark.timed
def test_a_call_sent_into_a_freeze_does_not_hide_it(start):
    server = start(*NO_RESTARTS, *OPEN_ADMIN, *SHORT_TIMEOUTS)
    with server.frozen("scheduler"):
        wait_until(lambda: server.status().ranks[0].signal_age_seconds > 0.3 * STALL)
        call = server.stub.StopProfile.future(common.StopProfileRequest())
        wait_until(lambda: server.states() == ["stalled"], STALL + 0.5)
        wait_until(lambda: server.states() == ["hung"], HANG)
    assert call.result().success


def test_a_lost_probe_is_sent_again(start):
    server = start("--stall-timeout", 2)
    server.script(loses=["request"])
    wait_until(lambda: server.journal("lost"))
    server.script(loses=[])
    probes = len(server.probes())
    holds_until(live_and_ready(server), lambda: len(server.probes()) > probes + 1, 5)
