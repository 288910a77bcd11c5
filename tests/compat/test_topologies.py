"""Servers that share a machine, span two nodes, or split a model into stages."""

import os
import signal

import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.common_pb2 import FlushCacheRequest

from smg_grpc_servicer.proto.status_pb2 import GetShmNamespaceRequest
from tests.support.calls import failure, generate_request
from tests.support.models import greedy_reference, reference_model, retrained, tiny_gpt2, tiny_llama
from tests.support.namespaces import AS_PID_1, needs_unshare
from tests.support.server import CLI, Server, files_of, free_ports
from tests.support.steering import PROMPT, check_a_pause, check_an_update
from tests.support.waiting import holds_for, wait_until


def expected(model):
    return greedy_reference(reference_model(model), PROMPT, 4)


@needs_unshare
@pytest.mark.long
def test_two_servers_that_are_both_pid_1_share_one_shm(tmp_path):
    def start(model):
        return Server(
            tmp_path, "--model-path", model, "--workers", 3, command=(*AS_PID_1, *CLI, "serve")
        )

    with start(tiny_gpt2()) as first, start(tiny_llama()) as second:
        described = []
        for server, model in ((first, tiny_gpt2()), (second, tiny_llama())):
            server.wait_ready()
            assert [worker.state for worker in server.status().warmup.workers] == ["done"] * 3
            for _ in range(12):
                stub = type(server.stub)(server.connect())
                assert stub.GetModelInfo(pb.GetModelInfoRequest()).model_path == model
                assert list(
                    list(stub.Generate(generate_request(PROMPT)))[-1].complete.output_ids
                ) == expected(model)
            described.append(server.status_stub.GetShmNamespace(GetShmNamespaceRequest()))
        assert [shm.pid for shm in described] == [1, 1]
        assert described[0].shm_namespace_id == described[1].shm_namespace_id
        assert described[0].args_segment != described[1].args_segment

        dead, alive = first.status().instance_id, second.status().instance_id
        first.supervisor().kill()
        first.wait_exit()
        assert any(path.name.startswith("sglang_loads_") for path in files_of(dead))
        neighbours_files = files_of(alive)
        with start(tiny_gpt2()) as third:
            assert third.status().phase == "loading"
            assert files_of(dead) == []
        assert files_of(alive) == neighbours_files
        assert list(second.generate(PROMPT).output_ids) == expected(tiny_llama())


def test_two_nodes_on_loopback(tmp_path):
    flags = ("--model-path", tiny_llama(), "--tp-size", 2, "--nnodes", 2)
    flags += ("--dist-init-addr", f"127.0.0.1:{free_ports(8)}")
    env = {"GLOO_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": "127.0.0.1"}
    with (
        Server(tmp_path, *flags, env=env) as leader,
        Server(tmp_path, *flags, "--node-rank", 1, env=env) as follower,
    ):
        assert list(leader.wait_ready().generate(PROMPT).output_ids) == expected(tiny_llama())
        assert follower.wait_ready().metric("phase", phase="serving") == 1
        for node, words in ((leader, "needs a server on one node"), (follower, "follows node 0")):
            assert words in node.command_line("restart-engine").stderr
        new = retrained(tiny_llama(), tmp_path / "new")
        check_an_update(leader, new, expected(new), tokens=20)
        (scheduler,) = follower.pids("scheduler")
        os.kill(scheduler, signal.SIGKILL)
        assert follower.wait_exit() == 1
        assert (
            f"error: scheduler dp0 tp1 pp0 (pid {scheduler}) was killed by SIGKILL" in follower.log
        )
        wait_until(lambda: not leader.check("readiness"), 30)


def test_pipeline_parallelism(tmp_path):
    flags = ("--model-path", tiny_llama(), "--pp-size", 2, "--stall-timeout", 2)
    with Server(tmp_path, *flags, env={"SGLANG_FORCE_STREAM_INTERVAL": "1000"}) as server:
        assert list(server.wait_ready().generate(PROMPT).output_ids) == expected(tiny_llama())
        # Only the last stage samples, and both have to end the request.
        dead_end = {"regex": "(yes|no)", "min_new_tokens": 8, "temperature": 0.7, "top_p": 0.9}
        code, details = failure(server.stream, tokens=20, sampling=dead_end)
        assert (code, details[:18]) == ("FAILED_PRECONDITION", "no token satisfies")
        silent = server.stream(tokens=1000, sampling={"stream_interval": 1000})
        next(silent)
        holds_for(lambda: server.check("readiness"), 4)
        silent.cancel()
        with server.frozen("scheduler", 1):
            wait_until(lambda: server.states() == ["stalled"], 4)
        assert server.wait_ready(10).stub.FlushCache(FlushCacheRequest(timeout_s=10)).success
        check_a_pause(server, "retract", 3, tokens=100)
        new = retrained(tiny_llama(), tmp_path / "new")
        check_an_update(server, new, expected(new), tokens=20)
