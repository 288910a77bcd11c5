"""A prefill/decode pair that speculates, whose decode side starts from its peer's draft state."""

from types import SimpleNamespace

import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.compat.test_prefill_decode import peer
from tests.compat.test_speculation import PROMPT, STALL, STOPS, speculating, target
from tests.support.calls import failure
from tests.support.models import greedy_reference, reference_model
from tests.support.readers import Reader
from tests.support.server import free_ports
from tests.support.waiting import holds_for, wait_until

# SGLang holds 512 tokens back for each request, so this is too small for the whole context.
POOL = 700
DECODE_FLAGS = ("--disaggregation-decode-retraction-backup", "none", "--max-total-tokens", POOL)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("pair"), free_ports(1)

    def start(mode, *flags):
        flags += ("--disaggregation-mode", mode, "--disaggregation-bootstrap-port", port)
        flags += ("--disaggregation-transfer-backend", "mooncake_tcp")
        return speculating(directory, "EAGLE", *flags, env={"SGLANG_HOST_IP": "127.0.0.1"})

    with (
        start("prefill") as prefill,
        start("decode", *DECODE_FLAGS) as decoder,
    ):
        yield SimpleNamespace(prefill=prefill.wait_ready(), decode=decoder.wait_ready(), port=port)


@pytest.fixture(scope="module")
def expected():
    return greedy_reference(reference_model(target()), PROMPT, 60)


def decoding(pair, room, prompt=PROMPT, **fields):
    fields["disaggregated_params"] = peer(pair, room)
    reader = Reader(pair.decode.stream(prompt, 60, **fields))
    pair.prefill.generate(prompt, 60, **fields)
    return reader


def test_both_warm_up_and_stay_ready_while_idle(pair):
    assert "grammar" in pair.decode.status().warmup.workers[0].steps_run
    holds_for(lambda: pair.prefill.check("readiness") and pair.decode.check("readiness"), 3 * STALL)


def test_drafts_are_accepted_and_a_stop_among_them_ends_the_answer(pair, expected):
    (complete,) = decoding(pair, 1).completes()
    assert (list(complete.output_ids), complete.spec_accepted_tokens > 20) == (expected, True)
    for at in range(3, 9):
        (complete,) = decoding(
            pair, at, sampling=STOPS | {"stop_token_ids": [expected[at]]}
        ).completes()
        assert list(complete.output_ids) == expected[: at + 1]


def test_a_prompt_that_the_decode_server_could_never_admit_blocks_no_other(pair):
    longest = pair.decode.stub.GetModelInfo(pb.GetModelInfoRequest()).max_req_input_len
    assert POOL - 512 - 16 < longest < POOL - 512
    too_long = {"disaggregated_params": peer(pair, 10), "timeout": 10}
    assert failure(pair.decode.stream, [5] * (longest + 1), **too_long)[0] == "INVALID_ARGUMENT"
    (complete,) = decoding(pair, 11, [5] * longest).completes()
    assert (complete.finish_reason, complete.completion_tokens) == ("length", 1)


def test_an_idle_decode_server_whose_verify_step_gives_nan_is_not_ready(pair):
    with pair.decode.fault(nan_in_verify=None):
        wait_until(lambda: pair.decode.check("readiness") is False, 4 * STALL)
        assert "not finite" in pair.decode.reason("readiness")
    pair.decode.wait_ready(4 * STALL)


def test_nan_in_a_verify_step_fails_its_request(pair, expected):
    with pair.decode.fault(nan_in_verify=expected[6]):
        struck = decoding(pair, 20)
        assert struck.status() == "INTERNAL"
    assert struck.tokens() == expected[: min(len(struck.tokens()), 7)]


def test_after_a_clients_nan_the_next_client_shows_a_broken_verify_step(pair):
    with pair.decode.fault(nan_in_verify=None):
        assert decoding(pair, 21).status() == "INTERNAL"
        wait_until(lambda: pair.decode.check("readiness") is False, 4 * STALL)
    pair.decode.wait_ready(4 * STALL)


def test_a_restarted_decode_server_speculates_again(pair, expected):
    pair.decode.kill()
    pair.decode.wait_ready()
    assert list(decoding(pair, 30).completes()[0].output_ids) == expected
