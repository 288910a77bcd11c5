"""Two real ranks under SGLang's data-parallel controller."""

import concurrent.futures
import os
import signal
import time

import pytest
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.calls import completes, failure
from tests.support.models import greedy_reference, reference_model, retrained, tiny_gpt2, tiny_llama
from tests.support.server import Server, nothing_left_of
from tests.support.steering import PROMPT, check_a_kill, check_a_pause, check_an_update
from tests.support.waiting import holds_until, wait_until

STALL, HANG = 2, 5
FLAGS = ("--dp-size", 2, "--stall-timeout", STALL, "--hang-timeout", HANG)


def test_a_frozen_rank_is_named_and_a_killed_one_ends_the_server(tmp_path):
    flags = (*FLAGS, "--engine-restarts", 0, "--kv-events-config", '{"publisher": "zmq"}')
    flags += ("--preferred-sampling-params", '{"max_new_tokens": 5}')
    with Server(tmp_path, "--model-path", tiny_gpt2(), *flags) as server:
        server.wait_ready()
        listeners = server.inner_listeners()
        assert {address.ip for address in listeners} == {"127.0.0.1"}
        assert {5557, 5558} < {address.port for address in listeners}
        assert server.generate(tokens=None).completion_tokens == 5
        check_samples_share_one_prefill(server)
        check_round_robin_ignores_probes(server)
        assert server.stub.FlushCache(common.FlushCacheRequest()).success
        assert [load.dp_rank for load in server.stub.GetLoads(pb.GetLoadsRequest()).loads] == [0, 1]
        assert failure(server.stream, data_parallel_rank=2)[0] == "INVALID_ARGUMENT"

        with server.frozen("scheduler", 1):
            holds_until(
                lambda: server.generate(data_parallel_rank=0).completion_tokens == 4,
                lambda: server.check("readiness", server.address) is False,
                STALL + 1,
            )
            assert server.stub.HealthCheck(pb.HealthCheckRequest()).message.startswith(
                "rank 1 is stalled"
            )
            assert server.states() == ["busy", "stalled"]
            assert server.metric("scheduler_state", dp_rank=1, state="stalled") == 1
            assert server.check("liveness")
            wait_until(lambda: server.check("liveness") is False, HANG)
            wait_until(
                lambda: "event_loop" in server.log.partition("stack of scheduler dp1")[2], 30
            )
        server.wait_ready(10)

        victim = server.pids("scheduler")[1]
        stream = server.stream(tokens=1000, data_parallel_rank=0)
        next(stream)
        with nothing_left_of(server):
            os.kill(victim, signal.SIGKILL)
            killed_at = time.monotonic()
            assert failure(list, stream)[0] == "UNAVAILABLE"
            assert not server.check("readiness")
            assert time.monotonic() - killed_at < 1
            assert server.wait_exit() == 1
        assert f"error: scheduler dp1 tp0 pp0 (pid {victim}) was killed by SIGKILL" in server.log


def check_samples_share_one_prefill(server):
    for first, stream in ((1000, True), (2000, False)):
        done = completes(server.stream(range(first, first + 400), sampling={"n": 8}, stream=stream))
        assert [each.cached_tokens for each in done] == [0] + [399] * 7


def check_round_robin_ignores_probes(server):
    """Each rank has a prefix cache of its own, so a prompt is a hit only on its third sending."""
    hits = []
    for _ in range(3):
        probes = server.metric("health_signals_total", dp_rank=0)
        wait_until(lambda probes=probes: server.metric("health_signals_total", dp_rank=0) > probes)
        hits.append(server.generate(range(100, 120)).cached_tokens > 0)
    assert hits == [False, False, True]


@pytest.mark.long
def test_health_signals_an_update_a_restart_and_a_drain_without_a_tokenizer(tmp_path):
    flags = (*FLAGS, "--skip-tokenizer-init", "--drain-delay", 1, "--standby", "on")
    env = {"SGLANG_FORCE_STREAM_INTERVAL": "1000"}
    with Server(tmp_path, "--model-path", tiny_llama(), *flags, env=env) as server:
        server.wait_ready()
        new = retrained(tiny_llama(), tmp_path / "new")
        new_tokens = greedy_reference(reference_model(new), PROMPT, 8)
        server.wait_standby()
        wait_until(lambda: server.metric("health_signals_total", dp_rank=1, kind="request_backed"))
        silent = {"tokens": 400, "sampling": {"stream_interval": 1000}, "data_parallel_rank": 1}
        holds_until(
            lambda: (
                server.generate(**silent).completion_tokens == 400 and server.check("readiness")
            ),
            lambda: server.metric("health_signals_total", dp_rank=1, kind="requestless"),
        )
        assert failure(server.stream, sampling={"stop": ["x"]})[0] == "INVALID_ARGUMENT"
        check_a_pause(server, "retract", 0.5, tokens=60)
        check_an_update(server, new, new_tokens, tokens=40)
        check_a_kill(server, tokens=60)
        assert "starts anew" not in server.log

        streams = [server.stream(tokens=150, data_parallel_rank=rank) for rank in (0, 1)]
        for stream in streams:
            next(stream)
        with nothing_left_of(server):
            for process in server.family():
                process.terminate()
            wait_until(lambda: server.check("readiness") is False, 0.5)
            assert server.generate().completion_tokens == 4
            ends = concurrent.futures.ThreadPoolExecutor(1).submit(
                lambda: list(map(completes, streams))
            )
            holds_until(lambda: server.check("liveness"), ends.done)
            assert [done[0].completion_tokens for done in ends.result()] == [150, 150]
            assert server.wait_exit() == 0
        assert server.log.count("restarting the engine") == 1
