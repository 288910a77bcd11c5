"""The relay as a process: what it passes through, whom it finds, and how it ends."""

import contextlib
import re
import socket
import subprocess
import sys

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from smg_grpc_servicer.ipc import calls
from tests.contract.conftest import SMALL_WINDOW
from tests.contract.test_transport import tls_flags, write_certificate
from tests.scripted.scheduler import expected_tokens
from tests.scripted.server import ScriptedServer
from tests.support.calls import completes, failure, generate_request
from tests.support.faults import PLUGINS
from tests.support.readers import Reader
from tests.support.relay import Relay
from tests.support.server import free_ports, is_running, run_cli
from tests.support.traces import TRACE_ID, TRACEPARENT, attributes_of
from tests.support.waiting import holds_for, wait_until

KEY = [("authorization", "Bearer sesame")]


def test_each_port_speaks_for_its_own_replica_on_loopback(fleet, collector):
    flags = ("--api-key", "sesame", "--otlp-traces-endpoint", collector.address)
    relay, first, second = fleet("--workers", 2, "--api-key", "sesame", flags=flags)
    for position, server in enumerate((first, second)):
        stub, asked = relay.stub(position), pb.GetModelInfoRequest()
        assert stub.GetModelInfo(asked, metadata=KEY) == server.stub.GetModelInfo(
            asked, metadata=KEY
        )
        for call in (stub.GetModelInfo, stub.Generate):
            assert failure(call, asked)[0] == "UNAUTHENTICATED"
    for call, direct, request in [
        (stub.Generate, second.stub.Generate, generate_request([])),
        (stub.Embed, second.stub.Embed, pb.EmbedRequest()),
        (stub.Abort, second.stub.Abort, pb.AbortRequest()),
    ]:
        assert failure(call, request, metadata=KEY) == failure(direct, request, metadata=KEY)
    assert failure(relay.channel().unary_unary("/no.Such/Method"), b"")[0] == "UNIMPLEMENTED"
    garbage = relay.channel().unary_stream("/sglang.grpc.scheduler.SglangScheduler/Generate")
    assert failure(garbage, b"\xff\xff", metadata=KEY)[0] == "INVALID_ARGUMENT"
    listening = [
        sorted(each.laddr for each in process.net_connections() if each.status == "LISTEN")
        for process in relay.family()
    ]
    assert sorted(len(each) for each in listening) == [1, 1, 1]
    assert {each.ip.removeprefix("::ffff:") for (each,) in listening} == {"127.0.0.1"}

    # A move crosses processes, and takes the caller's key and trace along.
    reader = Reader(relay.stream(tokens=60, request_id="moved", metadata=[*KEY, TRACEPARENT]))
    wait_until(lambda: reader.responses)
    first.kill_whole()
    assert reader.completes()[0].output_ids == expected_tokens((1, 2, 3), 60)
    span = collector.of_request("moved")
    assert (span.trace_id.hex(), [event.name for event in span.events]) == (TRACE_ID, ["move"])
    assert attributes_of(span)["gen_ai.usage.output_tokens"] == 60


def test_streams_of_other_methods_keep_their_headers_and_their_lack(fleet):
    relay, server = fleet(shifts=[0])
    assert (
        "smg.servicer.v1.Streams"
        in ProtoReflectionDescriptorDatabase(relay.channel()).get_services()
    )
    events = relay.stub().SubscribeKvEvents(common.SubscribeKvEventsRequest(), timeout=30)
    # The router waits for these before it counts the subscription as open.
    events.initial_metadata()
    assert events.is_active()
    server.script(kv_batches=1)
    assert any(batch.events for batch in events)


def test_a_slow_reader_holds_back_its_replica_and_not_the_relays_memory(fleet):
    relay, server = fleet(shifts=[0], step_time=0)
    with grpc.insecure_channel(f"127.0.0.1:{relay.port}", SMALL_WINDOW) as channel:
        request = generate_request(tokens=3000, return_logprob=True, top_logprobs_num=1000)
        unread = SglangSchedulerStub(channel).Generate(request, timeout=120)
        wait_until(lambda: server.client_requests("end"), 60)
        # All 15 MB are made, and the relay has taken about one chunk.
        holds_for(lambda: relay.metric("kept_bytes") < 2 << 20, 0.5)
        assert server.status().requests_in_flight == 1
        assert completes(relay.stream())[0].completion_tokens == 4
        next(unread)
        server.kill_whole()
        with ScriptedServer(server.model.parent, "--port", server.port, port=server.port, shift=0):
            assert completes(unread)[0].output_ids == expected_tokens((1, 2, 3), 3000)


def test_sigterm_lets_streams_finish_and_move_until_the_deadline(fleet):
    relay, first, _ = fleet("--drain-timeout", 4)
    short, endless = (Reader(relay.stream(tokens=count)) for count in (40, 9000))
    wait_until(lambda: short.responses and endless.responses)
    family = relay.family()
    for process in family:
        process.terminate()
    wait_until(lambda: relay.probe("readiness") == 503)
    assert relay.probe("liveness") == 200
    assert failure(relay.stream) == ("UNAVAILABLE", "the relay is draining")
    first.kill_whole()
    assert short.completes()[0].completion_tokens == 40
    assert (endless.status(), endless.call.details()) == ("UNAVAILABLE", "the relay has shut down")
    assert relay.process.wait(10) == 0
    assert not any(map(is_running, family))


def test_a_dead_carrier_is_replaced_and_none_outlives_the_relay(fleet):
    relay, server = fleet(shifts=[0])
    reader = Reader(relay.stream(tokens=900))
    wait_until(lambda: reader.responses)
    relay.family()[1].kill()
    assert reader.status() == "UNAVAILABLE"
    wait_until(lambda: server.status().requests_in_flight == 0)
    relay.wait_count(1, "carrier_restarts_total")
    assert completes(relay.stub().Generate(generate_request(), wait_for_ready=True, timeout=30))
    carrier = relay.family()[1]
    relay.process.kill()
    wait_until(lambda: not is_running(carrier))


def test_a_name_is_followed_and_no_port_is_given_to_another_replica(tmp_path):
    names, port = tmp_path / "names", free_ports()
    env = {"PYTHONPATH": str(PLUGINS / "names"), "NAMES": str(names)}

    def publish(*hosts):
        (tmp_path / "draft").write_text(" ".join(f"127.0.0.{each}" for each in hosts))
        (tmp_path / "draft").replace(names)

    def replica(host, **options):
        flags = ("--host", f"127.0.0.{host}", "--port", port, "--standby", "off")
        server = ScriptedServer(
            tmp_path, *flags, port=port, shift=0, script={"step_time": 0.02}, **options
        )
        return running.enter_context(server)

    def model_at(relay, position):
        return relay.stub(position).GetModelInfo(pb.GetModelInfoRequest()).model_path

    with contextlib.ExitStack() as running:
        publish(1, 2)
        first, second, third = replica(1), replica(2, markers=["loading"]), replica(3)
        with Relay(tmp_path, f"replicas.test:{port}", env=env) as relay:
            base = relay.wait_ready(1).port
            wait_until(lambda: relay.listed_ports() == [base])
            second.finish_loading()
            first.wait_ready().admin(calls.Pause("retract"))
            wait_until(lambda: relay.listed_ports() == [base, base + 1])
            assert not relay.stub(0).HealthCheck(pb.HealthCheckRequest()).healthy
            first.admin(calls.Continue())
            reader = Reader(relay.stream(tokens=200))
            publish(2, 3)
            wait_until(lambda: relay.listed_ports() == [base + 1, base + 2])
            first.kill_whole()
            assert reader.completes()[0].completion_tokens == 200
            for silence in ("down", ""):
                names.write_text(silence)
                holds_for(lambda: relay.listed_ports() == [base + 1, base + 2], 1.5)
        # A router that has outlived it finds each port as it was.
        publish(1, 3)
        with Relay(tmp_path, f"replicas.test:{port}", env=env, port=base, file=relay.file) as relay:
            again = replica(1)
            wait_until(lambda: relay.listed_ports() == [base + 2, base + 3])
            assert [model_at(relay, at) for at in (2, 3)] == [str(third.model), str(again.model)]
            publish()
            again.wait_ready().kill_whole()
            wait_until(lambda: relay.listed_ports() == [base + 2])


def test_a_replica_that_cannot_be_watched_is_still_served(start, tmp_path):
    server = start("--api-key", "sesame", shift=0)
    with Relay(tmp_path, [server]) as relay:
        wait_until(lambda: relay.wait_ready().listed_ports() == [relay.port])
        assert completes(relay.stream(metadata=KEY))
        assert relay.log.count("too old or needs --api-key") == 1


def test_it_imports_neither_sglang_nor_torch():
    modules = "smg_grpc_servicer.cli.relay, smg_grpc_servicer.relay.carrier"
    heavy = "{'sglang', 'torch', 'transformers', 'tokenizers', 'zmq'}"
    check = f"import sys, {modules}; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--replicas", "no-port"], '"no-port", which is not HOST:PORT'),
        (["--replicas", "127.0.0.1:1, 127.0.0.1:1"], "each only once"),
        (["--replicas", "127.0.0.1:1", "--freeze-timeout", "0.1"], "at least 1"),
        (["--replicas", "127.0.0.1:1", "--discovery-file", "/no/folder/f"], "--discovery-file"),
        (["--replicas", "127.0.0.1:1", "--port", "TAKEN"], "cannot listen on 127.0.0.1"),
        (["--replicas", "127.0.0.1:1", "--metrics-port", "TAKEN"], "--metrics-port"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_flag_is_named(flags, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [taken.getsockname()[1] if each == "TAKEN" else each for each in flags]
        result = run_cli("relay", "--port", free_ports(), *flags)
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr
    assert "Traceback" not in result.stderr


def test_replicas_behind_mutual_tls(start, tmp_path):
    for name in ("server", "client"):
        write_certificate(tmp_path, name)
    server = start(*tls_flags(tmp_path), "--ssl-ca-certs", tmp_path / "client.crt", shift=0)
    files = {"--ca-cert": "server.crt", "--cert": "client.crt", "--key": "client.key"}
    flags = [word for flag, name in files.items() for word in (flag, tmp_path / name)]
    with Relay(tmp_path, f"{server.address},localhost:{server.port + 2}", *flags) as relay:
        assert completes(relay.wait_ready(1).stream())[0].completion_tokens == 4
        # That port speaks no TLS.
        asked = (relay.stub(1).HealthCheck, pb.HealthCheckRequest())
        wait_until(lambda: re.search("is unreachable: .*handshake", failure(*asked)[1], re.I))
