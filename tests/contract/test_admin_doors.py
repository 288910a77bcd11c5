"""Who may make an admin call, through which door, and with what input."""

import json
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from google.protobuf.message_factory import GetMessageClass
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.control.catalog import CATALOG
from smg_grpc_servicer.proto import admin_pb2, admin_pb2_grpc
from smg_grpc_servicer.rpc.auth import access_to
from tests.support.calls import failure
from tests.support.server import run_cli

METHODS = admin_pb2.DESCRIPTOR.services_by_name["Admin"].methods_by_name
ADMIN_KEY, API_KEY = "admin-key", "api-key"


def call(server, address, rpc, key=None, **fields):
    request = GetMessageClass(METHODS[rpc].input_type)(**fields)
    method = getattr(admin_pb2_grpc.AdminStub(server.connect(address)), rpc)
    return method(request, timeout=20, metadata=[("authorization", f"Bearer {key}")] if key else ())


def test_the_catalog_and_the_proto_have_the_same_calls_and_fields():
    in_catalog = {entry.rpc: set(entry.operation.__struct_fields__) for entry in CATALOG}
    assert in_catalog == {
        name: set(each.input_type.fields_by_name) for name, each in METHODS.items()
    }


def test_a_call_that_no_list_names_is_private():
    assert access_to("/sglang.grpc.scheduler.SglangScheduler/AddedLater") == "private"
    assert access_to("/new.Service/Generate") == "private"


@pytest.mark.parametrize(
    ("flags", "refusals"),
    [
        ((), {None: "PERMISSION_DENIED", "any": "PERMISSION_DENIED"}),
        (("--api-key", API_KEY), {None: "PERMISSION_DENIED", API_KEY: "PERMISSION_DENIED"}),
        (("--api-key", API_KEY, "--open-admin", "on"), {None: "UNAUTHENTICATED"}),
        (
            ("--api-key", API_KEY, "--admin-api-key", ADMIN_KEY, "--open-admin", "on"),
            {None: "UNAUTHENTICATED", "wrong": "UNAUTHENTICATED", API_KEY: "PERMISSION_DENIED"},
        ),
    ],
)
def test_without_the_key_no_route_or_rpc_has_any_effect(start, flags, refusals):
    server = start(*flags)
    fields = {
        "UpdateWeightsFromDisk": {"model_path": server.weights(7)},
        "SetLogLevel": {"log_level": "debug"},
        "LoadAdapter": {"lora_name": "a", "lora_path": "org/private"},
        "UnloadAdapter": {"lora_name": "a"},
    }
    older = {
        "LoadLoRAAdapter": pb.LoadLoRAAdapterRequest(lora_id="a", **fields["LoadAdapter"]),
        "UnloadLoRAAdapter": pb.UnloadLoRAAdapterRequest(lora_name="a"),
        "StartProfile": common.StartProfileRequest(),
        "StopProfile": common.StopProfileRequest(),
    }
    for rpc, request in older.items():
        for key, code in refusals.items():
            metadata = [("authorization", f"Bearer {key}")] if key else ()
            assert failure(getattr(server.stub, rpc), request, metadata=metadata)[0] == code
    for entry in CATALOG:
        given = fields.get(entry.rpc, {})
        for key, code in refusals.items():
            for address in (server.address, server.health_address):
                assert failure(call, server, address, entry.rpc, key, **given)[0] == code
            status, _ = server.post(entry.route, key, **given)
            assert status == (401 if code == "UNAUTHENTICATED" else 403)
    assert (server.journal("control"), server.history("control")) == ([], [])
    assert (server.check("readiness"), server.status().recovery.restarts) == (True, 0)
    assert server.command_line("cordon").returncode == 0
    assert server.check("readiness") is False


def test_with_the_key_every_door_opens(start):
    server = start("--admin-api-key", ADMIN_KEY)
    for address in (server.address, server.health_address):
        assert call(server, address, "Pause", ADMIN_KEY).message == "paused"
        assert server.status().paused == "in_place"
        call(server, address, "Continue", ADMIN_KEY)
        assert server.check("readiness")
    body = {"model_path": server.weights(7), "token_step": 3, "load_format": None}
    assert server.post("/update_weights_from_disk", ADMIN_KEY, **body) == (
        200,
        {"success": True, "message": "the weights are updated", "num_paused_requests": 0},
    )
    assert server.post("/configure_logging", ADMIN_KEY, log_level="WARN") == (200, None)
    assert server.journal("control", log_level="warning")

    # As from another machine, where the socket does not exist.
    socket = Path(server.status().admin_socket)
    elsewhere = "import os, smg_grpc_servicer.cli.main as m; os.access = lambda *_: 0; m.main()"
    command = [sys.executable, "-c", elsewhere, "cordon", server.health_address, "--reason", "far"]
    assert socket.parent.stat().st_mode & 0o077 == 0
    refused = subprocess.run(command, capture_output=True, text=True)
    assert (refused.returncode, "UNAUTHENTICATED" in refused.stderr) == (1, True)
    subprocess.run([*command, "--admin-api-key", ADMIN_KEY], check=True)
    assert server.reason("readiness") == "cordoned: far"


def test_bad_input_is_named_and_reaches_no_scheduler(start):
    server = start("--open-admin", "on")
    for route, body, words in [
        ("/pause_generation", {"mode": "later"}, "mode"),
        ("/configure_logging", {"log_level": "loud"}, "log_level must be one of"),
        ("/configure_logging", {"log_requests_level": 9}, "log_requests_level"),
        ("/configure_logging", {"dump_requests_folder": "/tmp"}, "dump_requests_folder"),
        ("/update_weights_from_disk", {}, "model_path"),
        ("/update_weights_from_disk", {"model_path": 5}, "model_path"),
        ("/update_weights_from_disk", {"model_path": "a\0b"}, "model_path must be one line"),
        ("/update_weights_from_disk", {"model_path": ".", "weight_version": "x" * 201}, "200"),
        ("/cordon", {"reason": "one\ntwo"}, "reason must be one line"),
        ("/cordon", {"reason": "\ud800"}, "not a JSON object"),
        ("/cordon", {"wait": -1}, "wait"),
    ]:
        status, reply = server.post(route, **body)
        assert (status, reply["success"], words in reply["message"]) == (400, False, True), reply
    for body in (b"[]", b"{", b"\xff", b"[" * 60_000):
        with pytest.raises(urllib.error.HTTPError) as caught:
            urllib.request.urlopen(f"{server.metrics_url}/cordon", body, timeout=5)
        with caught.value as reply:
            assert "not a JSON object" in json.load(reply)["message"]
    assert failure(call, server, None, "Cordon", wait=float("nan"))[0] == "INVALID_ARGUMENT"
    assert failure(call, server, None, "Pause", mode="later")[0] == "INVALID_ARGUMENT"
    result = run_cli("log-level", "loud", server.health_address)
    assert (result.returncode, "log_level must be one of" in result.stderr) == (1, True)
    assert (server.journal("control"), server.check("readiness")) == ([], True)


@pytest.mark.parametrize("entry", CATALOG, ids=lambda entry: entry.command)
def test_every_command_has_its_help(entry):
    result = run_cli(entry.command, "--help")
    assert (result.returncode, result.stderr) == (0, "")
    assert "default: 127.0.0.1:30002" in result.stdout


def test_adapters_and_profiles_have_commands_that_need_no_key(start, tmp_path):
    server = start(env={"TMPDIR": "/tmp", "SGLANG_TORCH_PROFILER_DIR": str(tmp_path / "traces")})
    assert server.stub.FlushCache(common.FlushCacheRequest()).success
    assert server.command_line("load-adapter", "mine", "/a", "--pinned").returncode == 0
    assert server.generate(lora_id="mine").completion_tokens == 4
    assert server.journal("control", name="LoadAdapter", lora_path="/a", pinned=True)
    again = server.command_line("load-adapter", "mine", "/b")
    assert (again.returncode, "is loaded" in again.stderr) == (1, True)
    assert server.command_line("unload-adapter", "mine").returncode == 0
    assert failure(server.stream, lora_id="mine")[0] == "INVALID_ARGUMENT"
    options = ("--output-dir", "slow", "--num-steps", 5, "--activities", "CPU")
    begun = server.command_line("start-profile", *options)
    assert begun.stdout == f"the traces will be in {tmp_path}/traces/slow\n"
    assert server.journal("control", name="StartProfile", num_steps=5, activities=["CPU"])
    assert server.command_line("stop-profile").returncode == 0
    events = [(each.summary.split()[0], bool(each.reason)) for each in server.history("control")]
    assert events[1:3] == [("load-adapter", False), ("load-adapter", True)]
