import hashlib
import io
import json
import zipfile

from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.e2e.single_rank.conftest import SECRET
from tests.support.calls import failure
from tests.support.waiting import wait_until


def test_model_info_is_true(server):
    info = server.stub.GetModelInfo(pb.GetModelInfoRequest())
    assert (info.vocab_size, info.max_context_length) == (50257, 1024)
    assert (info.served_model_name, info.model_type) == ("distilgpt2", "gpt2")
    assert (list(info.architectures), list(info.eos_token_ids)) == (["GPT2LMHeadModel"], [50256])
    assert (info.is_generation, info.supports_vision, info.num_labels) == (True, False, 0)


def test_server_info_is_true_and_holds_no_secret(server):
    info = server.stub.GetServerInfo(pb.GetServerInfoRequest())
    args = info.server_args
    assert (args["dp_size"], args["tp_size"], args["context_length"]) == (1, 1, 1024)
    assert args["max_running_requests"] > 0
    assert args["max_total_tokens"] == info.max_total_num_tokens == 8192
    assert info.scheduler_info["shm_namespace_id"].count(":") == 1
    assert SECRET not in str(info) + server.log + server.scrape()
    assert "model_loader_extra_config" not in args


def test_server_info_has_the_routers_hints(server):
    args = server.stub.GetServerInfo(pb.GetServerInfoRequest()).server_args
    assert (args["pairing_protocol"], args["supports_vision"]) == ("v1", False)
    assert args["engine_reasoning_parser"] == "deepseek-r1"
    assert args["constrained_decoding_start"] == "after_reasoning"
    assert not args["disable_overlap_schedule"]


def test_warm_up_covers_ordinary_traffic_and_then_freezes_the_schedulers_heap(server, tmp_path):
    (warmup,) = server.status().warmup.workers
    assert {"top-p and top-k", "repetition penalty", "logprobs", "grammar"} <= {*warmup.steps_run}
    assert not warmup.steps_skipped
    with server.fault(describes_gc_in=str(tmp_path / "gc")):
        server.generate(tokens=1)
    frozen, threshold = wait_until(lambda: json.loads((tmp_path / "gc").read_text() or "null"))
    assert (frozen > 100_000, threshold) == (True, 900)


def test_what_has_no_effect_is_warned_of_once(server):
    assert server.log.count("WARNING ignoring --log-level-http:") == 1
    assert server.log.count("WARNING ignoring SMG_SGLANG_SERVICER_IMPL:") == 1


def test_the_schedulers_listen_on_loopback_only(server):
    assert {address.ip for address in server.inner_listeners()} == {"127.0.0.1"}


def test_loads(server):
    (load,) = server.stub.GetLoads(pb.GetLoadsRequest(include=["core", "memory"])).loads
    assert load.max_total_num_tokens == load.memory.token_capacity == 8192
    assert not load.HasField("queues")


def test_the_tokenizer_archive_is_what_the_router_expects(server):
    *body, last = server.stub.GetTokenizer(common.GetTokenizerRequest())
    archive = b"".join(chunk.data for chunk in [*body, last])
    assert last.sha256 == hashlib.sha256(archive).hexdigest()
    assert not any(chunk.sha256 for chunk in body)
    names = set(zipfile.ZipFile(io.BytesIO(archive)).namelist())
    assert {"tokenizer.json", "config.json"} <= names
    assert "model.safetensors" not in names


def test_a_flush_is_refused_while_a_request_runs(server):
    stream = server.stream(tokens=1000)
    next(stream)
    refusal = server.stub.FlushCache(common.FlushCacheRequest(), metadata=server.admin_key)
    assert (refusal.success, "in flight" in refusal.message) == (False, True)
    stream.cancel()
    assert server.stub.FlushCache(
        common.FlushCacheRequest(timeout_s=10), metadata=server.admin_key
    ).success


def test_a_profile_writes_its_trace(server, tmp_path):
    def call(method, request):
        return getattr(server.stub, method)(request, metadata=server.admin_key)

    unwritable = common.StartProfileRequest(output_dir="/proc/no-such-place")
    assert failure(call, "StartProfile", unwritable)[0] == "INVALID_ARGUMENT"
    assert not call("StopProfile", common.StopProfileRequest()).success
    request = common.StartProfileRequest(
        output_dir=str(tmp_path), activities=["CPU"], with_stack=False
    )
    assert call("StartProfile", request).success
    server.generate()
    assert call("StopProfile", common.StopProfileRequest()).success
    assert list(tmp_path.glob("*.trace.json.gz"))


def test_lora_calls_need_lora(server):
    request = pb.LoadLoRAAdapterRequest(lora_id="a", lora_name="a", lora_path="a")
    assert (
        failure(server.stub.LoadLoRAAdapter, request, metadata=server.admin_key)[0]
        == "FAILED_PRECONDITION"
    )


def test_kv_events_tell_of_clients_prompts_only_and_resume(server):
    def read_until_stored(cursor, token):
        batches = []
        stream = server.stub.SubscribeKvEvents(
            common.SubscribeKvEventsRequest(start_sequence_number=cursor), timeout=20
        )
        server.generate([token] * 3)
        while token not in stored_tokens(batches):
            batch = next(stream)
            assert batch.load.max_running_requests > 0
            batches += [] if batch.load.load_only else [batch]
        stream.cancel()
        return batches

    def stored_tokens(batches):
        events = [event for batch in batches for event in batch.events]
        return [t for event in events for block in event.stored.blocks for t in block.token_ids]

    history = read_until_stored(0, 4242)
    numbers = [batch.sequence_number for batch in history]
    assert numbers == list(range(numbers[0], numbers[0] + len(history)))
    # The warm-up's prompt counts up from 10.
    assert "10, 11, 12, 13" not in str(stored_tokens(history))
    resumed = read_until_stored(numbers[-1], 4343)
    assert resumed[0].sequence_number == numbers[-1] + 1
