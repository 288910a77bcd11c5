"""DP attention's real loop, on two ranks. Only the forward is replaced."""

import time

import pytest
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.ipc import calls
from tests.support.faults import FaultyServer
from tests.support.models import distilgpt2, tiny_qwen3
from tests.support.readers import Reader
from tests.support.router import Router
from tests.support.server import free_ports, nothing_left_of
from tests.support.steering import check_a_kill, check_a_pause
from tests.support.waiting import holds_for, holds_until, wait_until

STALL = 2


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = (
        *("--model-path", tiny_qwen3(), "--served-model-name", "tiny", "--stall-timeout", STALL),
        *("--tp-size", 2, "--attn-dp-size", 2, "--dist-init-addr", f"127.0.0.1:{free_ports(16)}"),
        *("--max-running-requests", 16, "--load-balance-method", "total_tokens"),
        *("--engine-restarts", 1, "--standby", "off"),
    )
    with FaultyServer(
        tmp_path_factory.mktemp("dp"),
        *flags,
        always={"fixed_logits": True, "step_time": 0.02},
        # Load samples then travel as they do between nodes.
        env={"SGLANG_LOAD_SNAPSHOT_USE_ZMQ": "1"},
    ) as server:
        yield server.wait_ready()


def loads(server):
    return server.stub.GetLoads(pb.GetLoadsRequest()).loads


def test_an_empty_rank_stays_ready_beside_a_streaming_one(server):
    stream = server.stream(tokens=1000, data_parallel_rank=0)
    next(stream)
    holds_for(lambda: server.check("readiness"), 3 * STALL)
    assert server.states() == ["busy", "idle"]
    assert [load.num_running_reqs for load in loads(server)] == [1, 0]
    stream.cancel()


def test_loads_stay_fresh_and_the_server_ready_without_requests(server):
    holds_for(lambda: len(loads(server)) == 2 and server.check("readiness"), 3 * STALL)
    assert server.stub.FlushCache(common.FlushCacheRequest()).success


def test_a_stuck_queue_fails_beside_a_streaming_rank(server):
    stream = server.stream(tokens=1000, data_parallel_rank=0)
    next(stream)
    with server.fault(admits_nothing=True):
        stuck = server.stream(data_parallel_rank=1)
        wait_until(lambda: server.states() == ["busy", "stalled"], STALL + 1)
        assert "never admitted" in server.reason("readiness")
    assert list(stuck)[-1].complete.completion_tokens == 4
    stream.cancel()
    server.wait_ready(10)


@pytest.mark.parametrize("busy", [False, True])
def test_a_frozen_rank_fails(server, busy):
    stream = server.stream(tokens=1000 if busy else 1, data_parallel_rank=0)
    next(stream)
    with server.frozen("scheduler", 1):
        wait_until(lambda: server.states()[1] == "stalled", STALL + 1)
        assert server.check("readiness") is False
    stream.cancel()
    server.wait_ready(10)


def test_the_limit_on_running_requests_is_the_whole_servers(server):
    args = server.stub.GetServerInfo(pb.GetServerInfoRequest()).server_args
    assert args["max_running_requests"] == 16
    assert [load.max_running_requests for load in loads(server)] == [8, 8]


def test_a_dp_aware_router_sees_two_ranks_and_all_requests_succeed(server, tmp_path):
    flags = ("--dp-aware", "--policy", "round_robin", "--model-path", distilgpt2())
    with Router(tmp_path, f"grpc://{server.address}", *flags) as router:
        workers = router.wait_ready().get("/workers")["workers"]
        assert sorted(worker["url"][-2:] for worker in workers) == ["@0", "@1"]
        body = {"model": "tiny", "prompt": "Hello", "max_tokens": 2}
        assert [router.status_of("/v1/completions", **body) for _ in range(8)] == [200] * 8


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_pause(server, mode):
    check_a_pause(server, mode, STALL + 1, tokens=30)


def test_an_update_beside_a_stream_and_a_restart(server):
    stream = Reader(server.stream(tokens=50, data_parallel_rank=1))
    wait_until(lambda: stream.responses)
    server.admin(calls.UpdateWeights(tiny_qwen3()))
    assert stream.completes()[0].completion_tokens == 50
    check_a_kill(server, tokens=50)
    assert "starts anew" not in server.log


def test_a_controller_that_raises_ends_the_server_with_its_cause(server):
    assert server.metric("node_suspected") == 0
    holds_for(lambda: server.check("liveness"), STALL)
    assert server.metric("node_suspected") == 0
    with nothing_left_of(server):
        server.inject(controller_raises="no route")
        began = time.monotonic()
        holds_until(
            lambda: time.monotonic() - began < 3 * STALL, lambda: not server.check("liveness")
        )
        # A server that has been scraped stays until a scrape has seen this.
        assert server.metric("node_suspected") == 1
        assert server.wait_exit() == 3
    cause = "error: data-parallel controller crashed: RuntimeError: no route; the 1 --engine-"
    assert cause in server.log.splitlines()[-1]
