"""Models whose sliding layers have a pool of their own, with prompts that are longer than it."""

import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.faults import FaultyServer
from tests.support.readers import Reader
from tests.support.server import Server
from tests.support.vision_models import tiny_gemma4
from tests.support.waiting import wait_until

# SGLang gives the sliding layers four fifths.
POOL, WINDOW_POOL = 1500, 1200


@pytest.fixture
def flags():
    return ("--model-path", tiny_gemma4(), "--max-total-tokens", POOL, "--warmup-timeout", 60)


def test_our_own_long_requests_end(tmp_path, flags):
    flags += ("--warmup-prompt-lengths", "512,2048", "--chunked-prefill-size", 256)
    prompt = range(100, 100 + WINDOW_POOL + 100)
    with FaultyServer(tmp_path, *flags, "--hang-timeout", 30, always={"step_time": 0.02}) as server:
        undisturbed = server.wait_ready().generate(prompt, 100).output_ids
        reader = Reader(server.stream(prompt, 100, timeout=300))
        wait_until(reader.tokens, 60)
        # Its trial comes behind a blank of the same length.
        server.kill()
        assert reader.completes()[0].output_ids == undisturbed
        assert server.status().recovery.restarts == 1


DECODE = ("--disaggregation-mode", "decode", "--disaggregation-transfer-backend", "mooncake_tcp")
DECODE += ("--disaggregation-decode-retraction-backup", "none")
# With what SGLang holds back.
CASES = {
    "decode": (DECODE, 512),
    "no chunks": (("--chunked-prefill-size", -1, "--mem-fraction-static", 0.5), 0),
    "no cache": (("--disable-radix-cache", "--chunked-prefill-size", WINDOW_POOL // 2), 0),
}


@pytest.mark.parametrize(("further", "reserve"), CASES.values(), ids=CASES)
def test_where_a_prompt_must_fit_whole_the_longest_does(tmp_path, flags, further, reserve):
    flags += (*further, "--warmup-prompt-lengths", 2048)
    with Server(tmp_path, *flags, env={"SGLANG_HOST_IP": "127.0.0.1"}) as server:
        # Its warm-up has had the longest prompt.
        model = server.wait_ready().stub.GetModelInfo(pb.GetModelInfoRequest())
        assert WINDOW_POOL - reserve - 16 < model.max_req_input_len < WINDOW_POOL - reserve


def test_with_room_for_a_third_chunk_a_prompt_may_pass_the_window_pool(tmp_path, flags):
    flags += ("--disable-radix-cache", "--chunked-prefill-size", WINDOW_POOL // 2 - 50)
    with Server(tmp_path, *flags) as server:
        assert server.wait_ready().generate([5] * (POOL - 20), timeout=30).completion_tokens == 4
