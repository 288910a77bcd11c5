"""What listens beside the three ports, in each topology."""

import subprocess
import sys

import pytest

from tests.support.models import tiny_llama
from tests.support.namespaces import needs_unshare
from tests.support.server import CLI, Server, free_ports
from tests.support.waiting import holds_for, wait_until

# Gloo would take the address of the machine's name, and the rendezvous that of --host.
ELSEWHERE = "127.0.0.2"
RENAME = f"""
import os, socket, sys
socket.sethostname("{ELSEWHERE}")
os.execv(sys.argv[1], sys.argv[1:])
"""


@needs_unshare
@pytest.mark.parametrize("topology", ["--tp-size", "--pp-size"])
def test_on_one_node_they_use_loopback_whatever_the_host(tmp_path, topology):
    flags = ("--model-path", tiny_llama(), topology, 2, "--host", ELSEWHERE, "--standby", "off")
    command = ("unshare", "--uts", sys.executable, "-c", RENAME, *CLI, "serve")
    with Server(tmp_path, *flags, command=command) as server:
        health = f"{ELSEWHERE}:{server.port + 2}"
        wait_until(lambda: server.process.poll() or server.check("readiness", health), 200)
        assert {address.ip for address in server.inner_listeners()} == {"127.0.0.1"}


def test_an_address_that_the_operator_names_is_kept(tmp_path):
    port = free_ports(2)
    events = f'{{"publisher": "zmq", "endpoint": "tcp://{ELSEWHERE}:{port + 1}", "bind": true}}'
    flags = ("--dist-init-addr", f"{ELSEWHERE}:{port}", "--kv-events-config", events)
    with Server(tmp_path, "--model-path", tiny_llama(), *flags, "--standby", "off") as server:
        assert {(ELSEWHERE, port), (ELSEWHERE, port + 1)} <= server.wait_ready().inner_listeners()


def test_the_store_of_nixls_experts():
    code = """
import psutil, types
from sglang.srt.distributed import parallel_state
from smg_grpc_servicer.sglang.patches.inner_sockets import keep_inner_sockets_local

args = types.SimpleNamespace(nnodes=1, pp_size=1, load_format="auto", dist_init_addr=None)
keep_inner_sockets_local(args)
parallel_state._create_global_tcp_store(0, 1)
print({each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"})
"""
    variables = ("MASTER_ADDR=" + ELSEWHERE, f"SGLANG_TCP_STORE_PORT={free_ports(1)}")
    printed = subprocess.check_output(["env", *variables, sys.executable, "-c", code], text=True)
    assert printed.endswith("{'127.0.0.1'}\n")


def test_a_draining_follower_stays_for_as_long_as_node_0(tmp_path):
    flags = ("--model-path", tiny_llama(), "--tp-size", 2, "--nnodes", 2, "--stall-timeout", 2)
    flags += ("--dist-init-addr", f"127.0.0.1:{free_ports(8)}", "--drain-timeout", 600)
    env = {"GLOO_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": "127.0.0.1"}
    with (
        Server(tmp_path, *flags, env=env) as leader,
        Server(tmp_path, *flags, "--node-rank", 1, env=env) as follower,
    ):
        logged = leader.wait_ready().log
        follower.wait_ready().process.terminate()
        holds_for(lambda: leader.generate().completion_tokens == 4, 5)
        assert "c10d" not in leader.log.removeprefix(logged)
        # A frozen scheduler misses the end of its connections, as one does whose peer is cut off.
        with follower.frozen("scheduler"):
            leader.process.kill()
            assert follower.wait_exit(20) == 0
        assert "node 0 is gone" in follower.log
