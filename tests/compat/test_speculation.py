"""Speculative decoding on a real scheduler, with overlap. tests/full runs the other algorithms."""

import json
import re

import pytest
import torch
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.ipc import calls
from tests.support.calls import (
    chunks,
    completes,
    failure,
    generate_request,
    resume,
    streamed_tokens,
)
from tests.support.checkpoints import checkpoint
from tests.support.fair_time import fair_time
from tests.support.faults import FaultyServer
from tests.support.models import decode, encode, greedy_reference, guessable_llama, reference_model
from tests.support.readers import Reader, stays_live_until_read
from tests.support.waiting import wait_until

STALL, POOL, CONTEXT = 3, 1024, 256
PROMPT = [11, 222, 3333, 44]
STOPS = {"ignore_eos": False}


def target():
    return f"{guessable_llama()}/target"


def speculating(directory, algorithm, *further, branches=1, **options):
    flags = ("--model-path", target(), "--speculative-algorithm", algorithm)
    flags += ("--speculative-num-draft-tokens", 3 + branches)
    if algorithm != "NGRAM":
        flags += ("--speculative-draft-model-path", f"{guessable_llama()}/{algorithm.lower()}")
        flags += ("--speculative-num-steps", 3, "--speculative-eagle-topk", branches)
    flags += ("--stall-timeout", STALL, "--max-total-tokens", POOL, "--enable-return-hidden-states")
    # As on a GPU.
    flags += ("--warmup-features", "on", "--warmup-batch-sizes", "4,16,64")
    flags += ("--warmup-prompt-lengths", "128,512,2048,8192")
    return FaultyServer(directory, *flags, *further, plugins=["speculation"], **options)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with speculating(tmp_path_factory.mktemp("speculation"), "STANDALONE") as server:
        yield server


@pytest.fixture
def server(running):
    running.inject()
    return running.wait_ready()


def arguments(server):
    return server.stub.GetServerInfo(pb.GetServerInfoRequest()).server_args


@pytest.fixture
def expected(server):
    """What `transformers` gives. NGRAM can guess it once it has seen it."""
    tokens = greedy_reference(reference_model(target()), PROMPT, 60)
    assert list(server.generate(PROMPT, 60).output_ids) == tokens
    return tokens


def logprobs_of(tokens):
    with torch.no_grad():
        logits = reference_model(target())(torch.tensor([PROMPT + tokens[:-1]])).logits
    return logits[0, len(PROMPT) - 1 :].log_softmax(-1)


def test_steps_accept_several_tokens_under_overlap(server, expected):
    responses = list(server.stream(PROMPT, 60))
    (complete,) = completes(responses)
    assert list(complete.output_ids) == expected
    assert 20 < complete.spec_accepted_tokens <= complete.spec_draft_tokens
    assert max(len(chunk.token_ids) for chunk in chunks(responses)) > 1
    assert not arguments(server)["disable_overlap_schedule"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_limit_cuts_tokens_and_logprobs_wherever_it_falls(server, expected, stream):
    reference = logprobs_of(expected)
    asked = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [5]}
    for count in (*range(1, 10), 60):
        responses = list(server.stream(PROMPT, count, stream=stream, **asked))
        (complete,) = completes(responses)
        logprobs, rows = complete.output_logprobs, reference[:count]
        assert list(complete.output_ids) == list(logprobs.token_ids) == expected[:count]
        assert logprobs.token_logprobs == pytest.approx(rows.amax(-1).tolist(), abs=2e-3)
        assert [each.token_ids for each in logprobs.top_logprobs] == rows.topk(2).indices.tolist()
        asked_for = [each.values[0] for each in logprobs.token_ids_logprobs]
        assert asked_for == pytest.approx(rows[:, 5].tolist(), abs=2e-3)
        assert all(each.token_ids == each.output_logprobs.token_ids for each in chunks(responses))


def test_the_first_stop_wins_wherever_it_falls(server, expected):
    for at in range(3, 11):
        earlier, later = (decode(expected[each - 1 : each + 1]) for each in (at, at + 1))
        by_token = {"stop_token_ids": [expected[at]]}
        for stops, matched in (
            (by_token, expected[at]),
            (by_token | {"stop": [later]}, expected[at]),
            ({"stop": [later, earlier]}, earlier),
        ):
            complete = server.generate(PROMPT, 60, sampling=STOPS | stops, return_logprob=True)
            assert list(complete.output_ids) == expected[: at + 1], stops
            assert len(complete.output_logprobs.token_logprobs) == at + 1
            assert (complete.matched_stop_str or complete.matched_token_id) == matched


def test_minimums_penalties_and_grammars_hold_within_a_step(server, expected):
    eager = STOPS | {"stop_token_ids": [9], "logit_bias": {"9": 99}}
    for least in range(4, 9):
        complete = server.generate(PROMPT, 60, sampling=eager | {"min_new_tokens": least})
        assert list(complete.output_ids) == [*expected[:least], 9]
    # The bias keeps the same two tokens ahead, until their penalties outweigh it.
    biased = {"logit_bias": {"7": 25, "8": 24}, "frequency_penalty": 2}
    tokens = list(server.generate(PROMPT, 30, sampling=biased).output_ids)
    scores = logprobs_of(tokens)
    scores[:, 7:9] += torch.tensor([25, 24])
    for position, token in enumerate(tokens):
        scores[position + 1 :, token] -= 2
    assert scores.argmax(-1).tolist() == tokens
    schema = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 3, "maxItems": 3}
    for temperature in (0, 1):
        sampling = STOPS | {"temperature": temperature, "n": 2}
        for each in completes(
            server.stream(PROMPT, 60, sampling=sampling | {"regex": "[a-z]{30}"})
        ):
            assert re.fullmatch("[a-z]{30}", decode(each.output_ids))
    schemed = STOPS | {"json_schema": json.dumps(schema), "logit_bias": {str(*encode(" ")): -99}}
    assert decode(server.generate(PROMPT, 12, sampling=schemed).output_ids).startswith("[")


def test_requests_that_fill_the_context_and_the_cache_end_whole(server):
    streams = [server.stream([100 + n] * 180, 1000, stream=n % 2) for n in range(6)]
    for stream in streams:
        (complete,) = completes(stream)
        assert complete.finish_reason == "length"
        assert CONTEXT - 12 < 180 + complete.completion_tokens < CONTEXT
    assert server.status().recovery.restarts == 0


def test_an_unstreamed_request_gives_its_tokens_up_as_it_goes(server, expected):
    # The worker reports its counts a moment late.
    assert failure(server.stream, [])[0] == "INVALID_ARGUMENT"
    wait_until(lambda: "INVALID_ARGUMENT" in server.scrape())
    made = server.metric("tokens_total", kind="generated")
    with server.fault(step_time=0.02):
        stream = server.stream(PROMPT, 230, stream=False, request_id="mine")
        wait_until(lambda: server.metric("tokens_total", kind="generated") > made + 50, 30)
        server.stub.Abort(pb.AbortRequest(request_id="mine"))
        (complete,) = completes(stream)
    assert (complete.finish_reason, complete.output_ids[:50]) == ("abort", expected[:50])


# The second samples, and still always takes the likeliest token: the nearest tie is 0.004.
@pytest.mark.parametrize("temperature", [0, 1e-4])
def test_nan_in_a_verify_step_fails_only_its_request(server, expected, temperature):
    model = reference_model(target())
    outputs = (([5, last], greedy_reference(model, [5, last], 12)) for last in range(6, 99))
    prompt, other = next(each for each in outputs if set(each[1]).isdisjoint(expected))
    for at in range(5, 9):
        with server.fault(nan_in_verify=expected[at]):
            struck = Reader(server.stream(PROMPT, 60, sampling={"temperature": temperature}))
            assert list(server.generate(prompt, 12).output_ids) == other
            assert struck.status() == "INTERNAL"
        assert struck.call.details() == "the model's logits are not finite"
        assert struck.tokens() == expected[: min(len(struck.tokens()), at + 1)]


def test_nan_after_a_rejected_draft_fails_nobody(server, expected):
    drafts = reference_model(f"{guessable_llama()}/standalone")
    at = next(
        at
        for at in range(2, 60)
        if greedy_reference(drafts, [expected[at - 1]], 1) == [expected[at]]
    )
    banned = {"logit_bias": {str(expected[at]): -99}}
    without_it = server.generate(PROMPT, at + 5, sampling=banned).output_ids
    with server.fault(nan_in_verify=expected[at]):
        assert server.generate(PROMPT, at + 5, sampling=banned).output_ids == without_it


def test_a_server_whose_verify_step_gives_nan_is_not_ready(server):
    with server.fault(nan_in_verify=None):
        wait_until(lambda: server.check("readiness") is False, 4 * STALL)
        assert "not finite" in server.reason("readiness")
    server.wait_ready(4 * STALL)


def test_a_dead_end_and_slow_masks_fail_only_their_requests(server, expected):
    dead_end = STOPS | {"regex": "a b c", "min_new_tokens": 12, "temperature": 0.7}
    code, details = failure(server.stream, tokens=20, sampling=dead_end)
    assert (code, details[:18]) == ("FAILED_PRECONDITION", "no token satisfies")
    costly = server.stream(encode("Once upon a time"), 40, sampling={"regex": r"(\w+ ?){1,50}\."})
    next(costly)
    began = fair_time()
    assert list(server.generate(PROMPT, 20).output_ids) == expected[:20]
    code, details = failure(list, costly)
    assert (code, "too costly" in details) == ("FAILED_PRECONDITION", True)
    assert fair_time() - began < 6


def test_hidden_states_are_right_or_refused(server, expected):
    if (algorithm := arguments(server)["speculative_algorithm"]) != "EAGLE":
        code, details = failure(server.stream, return_hidden_states=True)
        assert (code, details.endswith(algorithm)) == ("INVALID_ARGUMENT", True)
        return
    for count in range(6, 10):
        prompt = [1000 + count, *PROMPT]
        complete = server.generate(prompt, count, return_hidden_states=True)
        fed = torch.tensor([[*prompt, *complete.output_ids[:-1]]])
        with torch.no_grad():
            wanted = reference_model(target())(fed, output_hidden_states=True).hidden_states[-1][0]
        states = torch.tensor([list(each.values) for each in complete.all_hidden_states])
        assert torch.allclose(states, wanted, atol=1e-2)


def test_resume_goes_on_from_any_chunk_and_sees_an_end_among_accepted_tokens(server, expected):
    server.wait_weights_id()
    for sampling in ({}, STOPS | {"stop_token_ids": [expected[40]]}):
        request = generate_request(PROMPT, 60, sampling=sampling)
        whole = list(server.stub.Generate(request))
        for cut in {*range(1, len(whole), 5), len(whole) - 1}:
            joined = [*whole[:cut], *resume(server, request, whole[:cut])]
            assert streamed_tokens(joined) == streamed_tokens(whole)
            ends = [(c.output_ids, c.matched_token_id) for c in completes([*joined, *whole])]
            assert ends[0] == ends[1]


# Last, since it leaves other weights.
def test_an_update_a_pause_and_a_crash(server, expected, tmp_path):
    def turn_the_head(tensors):
        return tensors | {"lm_head.weight": tensors["lm_head.weight"].roll(1, 0)}

    new = checkpoint(target(), tmp_path / "new", turn_the_head)
    server.admin(calls.UpdateWeights(new))
    expected = greedy_reference(reference_model(new), PROMPT, 60)
    complete = server.generate(PROMPT, 60)
    assert list(complete.output_ids) == expected
    if arguments(server)["speculative_algorithm"] == "STANDALONE":
        # Given the target's weights, it would guess every token.
        assert complete.spec_accepted_tokens == 0

    def start_mixed():
        kinds = ({}, {"stream": False}, {"sampling": {"n": 2}}, {"return_logprob": True})
        kinds += ({"sampling": {"repetition_penalty": 1.5}}, {"sampling": {"regex": "[a-z ]{900}"}})
        return [Reader(server.stream(PROMPT, 60, timeout=300, **kind)) for kind in kinds]

    def outputs(readers):
        done = [each for reader in readers for each in reader.completes()]
        return [(each.output_ids, each.output_logprobs.token_ids) for each in done]

    undisturbed = outputs(start_mixed())
    server.inject(step_time=0.1)
    readers = start_mixed()
    wait_until(lambda: len(readers[0].tokens()) > 3, 60)
    server.admin(calls.Pause("retract"))
    paused_at = len(readers[0].tokens())
    server.admin(calls.Continue())
    wait_until(lambda: len(readers[0].tokens()) > paused_at + 1, 60)
    with server.fault(raises="broken"):
        server.wait_restarts(1)
        assert not readers[0].done
    stays_live_until_read(server, readers, 200)
    assert outputs(readers) == undisturbed
    assert server.metric("requests_quarantined_total") == 0
