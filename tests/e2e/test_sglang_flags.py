"""No flag of SGLang's is ignored in silence."""

import logging
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.flags import SHARED_FLAGS
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.sglang import flag_policy
from smg_grpc_servicer.sglang.versions import import_sglang

# Below sglang/srt: what runs in SGLang's front end, and so never here.
FRONT_END = re.compile(
    r"entrypoints/|rust_server/|grpc/|ray/|parser/|function_call/|checkpoint_engine/|multimodal/"
    r"|disaggregation/encoder/|lora/lora_registry|observability/(request_|metrics_collector)"
    r"|managers/(tokenizer_|detokenizer_|multi_tokenizer|async_dynamic|multimodal_proc|configure_)"
    r"|models/.*(chat|embedding_gemma2)|utils/(auth|gc_utils)"
)
ARGUMENT_CODE = re.compile(r"arg_groups/|server_args|runtime_context")
# Through files of the two kinds above.
ALSO_READ_BY_SCHEDULERS = {
    "enable_dp_attention_local_control_broadcast",
    "prefill_delayer_forward_passes_buckets",
    "prefill_delayer_wait_seconds_buckets",
}


@pytest.fixture(scope="module")
def sgl():
    return import_sglang()


def test_every_flag_that_only_the_front_end_reads_is_acted_on_refused_or_warned_of(sgl):
    root = Path(sgl.engine.__file__).parents[1]
    in_front_end, elsewhere = set(), set()
    for path in root.rglob("*.py"):
        name = str(path.relative_to(root))
        if not ARGUMENT_CODE.match(name):
            readers = in_front_end if FRONT_END.match(name) else elsewhere
            readers.update(re.findall(r'[."](\w+)', path.read_text()))
    fields = {field.name for field in msgspec.structs.fields(sgl.ServerArgs)}
    front_end_only = fields & in_front_end - elsewhere
    assert {"log_requests", "max_host_loras", "limit_mm_data_per_request"} <= front_end_only
    handled = {flag.name for flag in SHARED_FLAGS} | {*flag_policy.ACTED_ON, *flag_policy.REFUSED}
    handled |= flag_policy.THE_ROUTERS_WORK.keys()
    handled |= {name for names in flag_policy.WITHOUT_EFFECT.values() for name in names}
    assert front_end_only - handled - ALSO_READ_BY_SCHEDULERS == set()


def check(sgl, *flags):
    flag_policy.check_flags(sgl, sgl.prepare_server_args(["--model-path", "m", *flags]))


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--checkpoint-engine-wait-weights-before-ready"], "would serve the placeholder weights"),
        (["--elastic-ep-backend", "mooncake"], "--elastic-ep-backend is not supported"),
        (["--max-ep-size", "4"], "--max-ep-size is not supported"),
        (["--warmups", "any"], "--warmups needs SGLang's own server"),
        (["--chat-template", "t"], "--chat-template would change nothing.* its --chat-template$"),
        (["--default-chat-template-kwargs", '{"a": 1}'], "the router has no such flag"),
        (["--mm-process-config", '{"image": {}}'], "--mm-process-config .* no such flag"),
        (["--allowed-media-domains", "a.example"], "its --mm-allowed-media-domains"),
        (["--no-allow-local-media-files"], "^--no-allow-local-media-files would change nothing"),
    ],
)
def test_flags_that_would_give_wrong_answers_are_refused(sgl, flags, error):
    with pytest.raises(FatalError, match=error):
        check(sgl, *flags)


def test_the_flags_that_a_refusal_names_are_the_routers():
    usage = subprocess.check_output(
        [sys.executable, "-m", "smg.launch_router", "--help"], text=True
    )
    assert set(flag_policy.THE_ROUTERS_WORK.values()) - set(usage.split()) == {""}


def test_restarts_are_refused_on_several_nodes(sgl):
    args = sgl.prepare_server_args(["--model-path", "m", "--nnodes", "2"])
    flag_policy.check_restarts(args, Settings(engine_restarts=0))
    for option, setting in (
        ("--engine-restarts", {"engine_restarts": 1}),
        ("--queue-while-recovering on", {"queue_while_recovering": "on"}),
        ("--weight-cache-mode daemon", {"weight_cache_mode": "daemon"}),
    ):
        with pytest.raises(FatalError, match=f"{option} needs a server on one node"):
            flag_policy.check_restarts(args, Settings(**setting))


def test_no_side_of_a_pair_queues_through_a_restart(sgl):
    args = sgl.prepare_server_args(["--model-path", "m", "--disaggregation-mode", "decode"])
    with pytest.raises(FatalError, match="not for a prefill or decode server"):
        flag_policy.check_restarts(args, Settings(queue_while_recovering="on"))


def test_the_rust_server_is_refused():
    flag_policy.refuse_rust_server({"SGLANG_RUST_SERVER": "0"})
    with pytest.raises(FatalError, match="SGLANG_RUST_SERVER"):
        flag_policy.refuse_rust_server({"SGLANG_RUST_SERVER": "1"})


def test_a_flag_without_effect_gets_one_warning_and_others_none(sgl, monkeypatch):
    warnings = []
    handler = logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    monkeypatch.setattr(flag_policy.logger, "handlers", [handler])
    check(sgl, "--tp-size", "2")
    assert warnings == []
    check(sgl, "--enable-http2", "--fastapi-root-path", "/x")
    assert warnings == [
        "ignoring --enable-http2, --fastapi-root-path: "
        "they belong to SGLang's own HTTP or gRPC server"
    ]
