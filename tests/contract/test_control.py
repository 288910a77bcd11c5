"""Calls that every rank answers, loads, and KV events."""

import urllib.error
import urllib.request

import pytest
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.contract.conftest import OPEN_ADMIN
from tests.support.calls import completes, failure
from tests.support.fair_time import stretched
from tests.support.waiting import holds_for, wait_until

ADAPTER = pb.LoadLoRAAdapterRequest(lora_id="id", lora_name="name", lora_path="path")


def test_one_failing_rank_fails_the_call(start):
    server = start(*OPEN_ADMIN, ranks=2)
    server.script(1, control_fails=True)
    reply = server.stub.StopProfile(common.StopProfileRequest())
    assert (reply.success, reply.message) == (False, "failed on 1 of 2 ranks: StopProfile done")
    assert not server.stub.LoadLoRAAdapter(ADAPTER).success
    server.script(1, control_fails=False)
    assert "use another" in server.stub.LoadLoRAAdapter(ADAPTER).message


def test_a_late_reply_is_not_taken_for_the_next_calls(start):
    server = start(*OPEN_ADMIN, "--control-timeout", 1, ranks=2)
    server.script(1, control_blocked=True)
    assert failure(server.stub.LoadLoRAAdapter, ADAPTER)[0] == "DEADLINE_EXCEEDED"
    second = server.stub.StopProfile.future(common.StopProfileRequest())
    server.script(1, control_blocked=False)
    assert second.result().message == "StopProfile done"
    (late,) = server.stub.ListLoadedLoRAAdapters(pb.ListLoadedLoRAAdaptersRequest()).loaded_adapters
    assert (late.lora_id, late.lora_name, late.lora_path) == ("id", "name", "path")


def test_a_lost_reply_holds_up_later_calls_only_for_its_budget(start):
    server = start(*OPEN_ADMIN, "--control-timeout", 1)
    server.script(loses=["control"])
    assert failure(server.stub.LoadLoRAAdapter, ADAPTER)[0] == "DEADLINE_EXCEEDED"
    server.script(loses=[])
    assert server.stub.StopProfile(common.StopProfileRequest()).success


def test_an_adapter_is_unloaded_only_after_its_requests(start):
    server = start(
        *OPEN_ADMIN,
    )
    assert list(server.stub.LoadLoRAAdapter(ADAPTER).loaded_lora_ids) == ["id"]
    server.script(admits=False)
    stream = server.stream(lora_id="id")
    wait_until(lambda: server.client_requests())
    unload = server.stub.UnloadLoRAAdapter.future(pb.UnloadLoRAAdapterRequest(lora_name="name"))
    wait_until(
        lambda: (
            not server.stub.ListLoadedLoRAAdapters(
                pb.ListLoadedLoRAAdaptersRequest()
            ).loaded_adapters
        )
    )
    assert failure(server.stream, lora_id="id")[0] == "INVALID_ARGUMENT"
    holds_for(lambda: not server.journal("control", name="UnloadAdapter"), 0.2)
    assert server.stub.StopProfile(common.StopProfileRequest(), timeout=5).success
    assert "still being" in server.stub.LoadLoRAAdapter(ADAPTER).message
    server.script(admits=True)
    assert completes(stream)[0].completion_tokens == 4
    assert unload.result().success
    assert not server.stub.UnloadLoRAAdapter(pb.UnloadLoRAAdapterRequest(lora_name="name")).success


def test_loads_come_from_memory_and_leave_out_a_silent_rank(start):
    server = start("--stall-timeout", 1, ranks=2, script={"step_time": 0.01})

    def loads(**fields):
        return server.stub.GetLoads(pb.GetLoadsRequest(**fields), timeout=stretched(1))

    stream = server.stream(tokens=50_000, data_parallel_rank=1)
    wait_until(lambda: [load.num_total_reqs for load in loads().loads] == [0, 1])
    assert [load.dp_rank for load in loads(dp_rank=0).loads] == [0]
    assert loads(include=["queues"]).loads[0].HasField("queues")
    assert not loads(include=["core"]).loads[0].HasField("queues")
    assert (
        failure(loads, include=["everything"])[0]
        == failure(loads, dp_rank=2)[0]
        == "INVALID_ARGUMENT"
    )
    with server.frozen("scheduler", 0):
        wait_until(lambda: [load.dp_rank for load in loads().loads] == [1])
        assert (loads().dp_rank_count, loads().aggregate.total_running_reqs) == (2, 1)
    stream.cancel()


@pytest.mark.parametrize(
    ("key", "body", "status"),
    [
        ("admin", b"", 200),
        ("user", b"", 403),
        ("", b"", 401),
        ("admin", b"{", 400),
        ("admin", b'{"num_steps": 0}', 400),
    ],
)
def test_the_profile_route(start, key, body, status):
    server = start("--api-key", "user", "--admin-api-key", "admin")
    request = urllib.request.Request(
        f"{server.metrics_url}/start_profile", body, {"Authorization": f"Bearer {key}"}
    )
    try:
        answer = urllib.request.urlopen(request, timeout=10)
    except urllib.error.HTTPError as error:
        answer = error
    with answer:
        assert answer.status == status
    assert len(server.journal("control")) == (status == 200)
