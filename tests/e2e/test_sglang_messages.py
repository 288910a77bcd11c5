"""SGLang's real message classes and sockets, for what a CPU scheduler cannot be made to send."""

import asyncio
import logging
import math
from array import array
from types import SimpleNamespace

import msgspec
import pytest
import zmq

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.files import Files
from smg_grpc_servicer.ipc.work import Bootstrap, Generate
from smg_grpc_servicer.manager.manager import RequestManager
from smg_grpc_servicer.manager.requests import RequestTable
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.sglang.arguments import parse_args
from smg_grpc_servicer.sglang.engine import SglangEngine
from smg_grpc_servicer.sglang.inputs import Inputs
from smg_grpc_servicer.sglang.loads import to_load
from smg_grpc_servicer.sglang.model import public_args
from smg_grpc_servicer.sglang.outputs import Outputs
from smg_grpc_servicer.sglang.versions import import_sglang
from tests.scripted.engine import scripted_facts


@pytest.fixture(scope="module")
def sgl():
    return import_sglang()


@pytest.fixture
async def wire(sgl, tmp_path, monkeypatch):
    """A request manager on SGLang's three sockets, with the test in the schedulers' place."""
    facts = scripted_facts(dp_size=2)
    names = ("scheduler_input_ipc_name", "detokenizer_ipc_name", "tokenizer_ipc_name")
    ports = SimpleNamespace(
        instance_id="none", **{name: f"ipc://{tmp_path}/{name[:3]}" for name in names}
    )
    args = SimpleNamespace(
        kv_events_config=None,
        lora_paths=None,
        enable_trace=False,
        speculative_num_draft_tokens=None,
    )
    unpublished = {
        "get_parallel": lambda: SimpleNamespace(dp_size=2),
        "zmq_reader_owner": lambda caller: False,
        "start_disagg_service": lambda: None,
    }
    settings = Settings(stall_timeout=0.1)
    model = SimpleNamespace(
        args=args, tracing=None, tokenizer=None, position_processor=None, facts=lambda *_: facts
    )
    # There is no supervisor to tell.
    monkeypatch.setattr("smg_grpc_servicer.manager.notify.notify", lambda instance, message: None)
    instance = Instance.new(settings)
    engine = SglangEngine(SimpleNamespace(**vars(sgl) | unpublished), model, ports, instance)
    context = zmq.Context()
    sockets = {
        name: sgl.get_zmq_socket(
            context, zmq.PUSH if "token" in name else zmq.PULL, getattr(ports, name), False
        )
        for name in names
    }
    engine.finish_loading({}, Files())
    manager = RequestManager(engine, settings, print)
    engine.start(manager)
    while not all(rank.probe_sent_at for rank in manager.step().ranks):
        await asyncio.sleep(0.01)
    probes = [sgl.sock_recv(sockets[names[0]]) for _ in range(2)]
    yield SimpleNamespace(manager=manager, sockets=sockets, probe=probes[1])
    context.destroy(0)


@pytest.mark.parametrize("socket", ["detokenizer_ipc_name", "tokenizer_ipc_name"])
@pytest.mark.parametrize("rid", [None, "", "the probe's"])
async def test_a_health_check_output_on_either_socket(sgl, wire, socket, rid, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(RequestTable, "deliver", lambda *_: pytest.fail("looked up as a request"))
    assert wire.probe.routed_dp_rank == 1
    other, rank = wire.manager.step().ranks
    before = msgspec.structs.replace(rank)
    signal = sgl.HealthCheckOutput(
        rid=rid and wire.probe.rid, http_worker_ipc=wire.probe.http_worker_ipc
    )
    sgl.sock_send(wire.sockets[socket], signal)
    async with asyncio.timeout(5):
        while rank.signal_at == before.signal_at:
            await asyncio.sleep(0.01)
    assert rank.probe_sent_at is None
    assert (rank.request_backed_signals, rank.requestless_signals) == ((1, 0) if rid else (0, 1))
    assert (rank.progress_at > before.progress_at) == bool(rid)
    assert other.signal_at == before.signal_at
    assert caplog.records == []


def translate(sgl, message, **options):
    seen = []
    events = SimpleNamespace(on_rows=lambda rank, rows: seen.extend(rows))
    Outputs(sgl, events, seen.append, **{"drafts_per_step": 0} | options).dispatch(message)
    return seen


def test_speculative_counts(sgl):
    empty = {
        field.name: None
        for field in msgspec.structs.fields(sgl.BatchTokenIDOutput)
        if field.required
    }
    tokens = {"output_ids_flat": array("q", [5, 6, 7]), "output_ids_offsets": [0, 3]}
    if "output_ids" in empty:
        tokens = {"output_ids": [[5, 6, 7]], "prompt_tokens": [1], "cached_tokens": [0]}
    fields = {"rids": ["r"], "finished_reasons": [{"type": "length"}], "completion_tokens": [3]}
    batch = sgl.BatchTokenIDOutput(
        **empty | tokens | fields, spec_verify_ct=[2], spec_num_correct_drafts=[1]
    )
    ((_, made, detail),) = translate(sgl, batch, drafts_per_step=4)
    assert (made, detail.finish.spec_accepted_tokens, detail.finish.spec_draft_tokens) == (
        [5, 6, 7],
        1,
        8,
    )


@pytest.mark.parametrize(
    ("status", "code"),
    [(400, "INVALID_ARGUMENT"), (503, "RESOURCE_EXHAUSTED"), (500, "INTERNAL"), (None, None)],
)
def test_abort_notices(sgl, status, code):
    reason = {"type": "abort", "status_code": status, "message": "why"}
    ((rid, _, detail),) = translate(sgl, sgl.AbortReq(rid="r", finished_reason=reason))
    assert (rid, detail.finish.code, detail.finish.message) == ("r", code, "why")


def test_a_row_that_cannot_be_read_fails_its_request_and_aborts_it(sgl):
    abort, (rid, _, detail) = translate(sgl, sgl.AbortReq(rid="r", finished_reason={"new": 1}))
    assert (abort.rid, rid, detail.finish.code) == ("r", "r", "FAILED_PRECONDITION")


def test_an_embedding_that_is_not_finite_is_a_fault(sgl):
    batch = SimpleNamespace(
        rids=["good", "bad"],
        finished_reasons=[{"type": "length"}] * 2,
        embeddings=[[0.5], [math.nan]],
        request_stats=None,
    )
    rows = []
    Outputs(
        sgl, SimpleNamespace(on_rows=lambda _, seen: rows.extend(seen)), None, 0
    )._on_embeddings(batch)
    assert [detail.finish.fault for *_, detail in rows] == [None, "nan"]


@pytest.mark.parametrize(("made", "code"), [(6, None), (1, "UNAVAILABLE")])
def test_a_continuation_that_starts_afresh_is_stopped(sgl, made, code):
    fields = msgspec.structs.fields(sgl.BatchTokenIDOutput)
    given = {"rids": ["r"], "finished_reasons": [None], "completion_tokens": [made]}
    given |= {"output_ids_flat": array("q", [5]), "output_ids_offsets": [0, 1]}
    batch = sgl.BatchTokenIDOutput(**{each.name: None for each in fields if each.required} | given)
    rows, aborts = [], []
    outputs = Outputs(
        sgl, SimpleNamespace(on_rows=lambda _, seen: rows.extend(seen)), aborts.append, 0
    )
    outputs.continued["r"] = 5
    outputs.dispatch(batch)
    ((_, _, detail),) = rows
    assert (detail and detail.finish.code, len(aborts)) == (code, bool(code))


def test_active_ranks_go_back_to_the_controller(sgl):
    message = sgl.ActiveRanksOutput(status=[True, False])
    assert translate(sgl, message) == [message]


@pytest.mark.parametrize(
    ("queues", "waiting", "on_peer"),
    [
        ({"prefill_bootstrap_queue_reqs": 2}, 2, True),
        ({"prefill_inflight_queue_reqs": 1}, 0, True),
        ({"decode_prealloc_queue_reqs": 1, "decode_transfer_queue_reqs": 1}, 2, True),
        ({"prefill_bootstrap_queue_reqs": 2}, 3, False),
        ({"decode_retracted_queue_reqs": 1}, 1, False),
    ],
)
def test_which_load_samples_wait_on_a_peer(sgl, queues, waiting, on_peer):
    from sglang.srt.managers.load_snapshot import DisaggregationMetrics, LoadSnapshot

    snapshot = LoadSnapshot(
        num_waiting_reqs=waiting, disaggregation=DisaggregationMetrics("any", **queues)
    )
    assert to_load(snapshot).only_waits_on_peer == on_peer


def test_each_sample_gets_a_bootstrap_room_of_its_own(sgl):
    inputs = Inputs(sgl, scripted_facts(disaggregation="decode"), None, None)
    work = Generate(input_ids=[1], sampling={}, bootstrap=Bootstrap("127.0.0.1", 8998, 7))
    first, second = (inputs.request("r", work, sample) for sample in (0, 1))
    assert (first.bootstrap_host, first.bootstrap_port, first.bootstrap_room) == (
        "127.0.0.1",
        8998,
        7,
    )
    assert second.bootstrap_room >= 2**31
    assert inputs.probe("HEALTH_CHECK", 0).bootstrap_host == sgl.FAKE_BOOTSTRAP_HOST


@pytest.mark.parametrize(("follows_room", "rank"), [(False, 1), (True, None)])
def test_a_pin_holds_unless_the_operator_lets_the_room_decide(sgl, follows_room, rank):
    facts = scripted_facts(disaggregation="prefill", dp_size=2, follows_room=follows_room)
    work = Generate(input_ids=[1], sampling={}, dp_rank=1, bootstrap=Bootstrap("127.0.0.1", 1, 8))
    inputs = Inputs(sgl, facts, None, None)
    assert inputs.request("r", work, 0).routed_dp_rank == rank
    assert inputs.probe("HEALTH_CHECK", 1).routed_dp_rank == 1


def test_no_text_argument_is_reported_unless_it_is_known_to_be_public(sgl):
    names = sgl.prepare_server_args(["--model-path", "m"]).resolved_dict()
    reported = public_args(dict.fromkeys(names, "s3://user:hunter2@bucket/model?token=hunter2"))
    assert reported["model_path"] == "s3://bucket/model"
    assert "hunter2" not in str(reported)
    assert not [
        name for name in reported if "key" in name or "config" in name or "password" in name
    ]


@pytest.fixture
def parse(sgl, tmp_path):
    def parse(*argv, **config):
        settings = Settings(engine_argv=["--model-path", "m", *argv], engine_config=config)
        instance = Instance("0" * 16, settings, str(tmp_path))
        (tmp_path / instance.runtime_dir).mkdir()
        return parse_args(sgl, instance, [])

    return parse


def test_the_rest_of_a_config_file_reaches_sglang(parse):
    config = {"max-running-requests": "7", "served-model-name": "1.10", "revision": "0123456"}
    config |= {"tp-size": "2", "tensor-parallel-size": "4"}
    args = parse(**config, **{"trust-remote-code": "yes", "disable-radix-cache": "off"})
    assert (args.max_running_requests, args.tp_size) == (7, 4)
    assert (args.served_model_name, args.revision) == ("1.10", "0123456")
    assert (args.trust_remote_code, args.disable_radix_cache) == (True, False)


@pytest.mark.parametrize(
    ("argv", "error"),
    [
        (["--no-such-flag"], "SGLang refused its flags: unrecognized arguments: --no-such-flag$"),
        (["--api-k", "secret"], "write --api-key in full"),
    ],
)
def test_bad_flags_get_one_line(parse, argv, error):
    with pytest.raises(FatalError, match=error):
        parse(*argv)
