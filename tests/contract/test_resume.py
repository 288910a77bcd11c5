"""Resume on a scripted scheduler: what it counts and refuses, and how a client learns the id."""

import copy

import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.ipc import calls
from tests.scripted.scheduler import VOCAB_SIZE, expected_tokens
from tests.scripted.server import ScriptedServer
from tests.support.calls import (
    completes,
    failure,
    generate_request,
    resume,
    streamed_tokens,
    weights_ids,
)
from tests.support.readers import Reader
from tests.support.waiting import wait_until

PROMPT = (1, 2, 3)
SLOW = {"step_time": 0.01}


def one_by_one(responses):
    """As they come from an engine that is slower than its reader."""
    made = {}
    for response in responses:
        if response.HasField("complete"):
            yield response
        for at, token in enumerate(response.chunk.token_ids):
            single, whole = copy.deepcopy(response), response.chunk.output_logprobs
            made[single.chunk.index] = made.get(single.chunk.index, 0) + 1
            single.chunk.token_ids[:] = [token]
            single.chunk.completion_tokens = made[single.chunk.index]
            for field, values in whole.ListFields():
                getattr(single.chunk.output_logprobs, field.name).__delitem__(slice(None))
                getattr(single.chunk.output_logprobs, field.name).extend(values[at : at + 1])
            yield single


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ScriptedServer(tmp_path_factory.mktemp("resume"), shift=0) as server:
        server.wait_ready().wait_weights_id()
        wait_until(lambda: weights_ids(server.stream())[-1])
        yield server


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"return_logprob": True, "top_logprobs_num": 2},
        {"sampling": {"n": 3}},
        {"sampling": {"n": 3}, "stream": False},
    ],
    ids=str,
)
def test_a_break_after_any_response_changes_nothing(server, fields):
    request = generate_request(PROMPT, 4, request_id="mine", **fields)
    whole = list(one_by_one(server.stub.Generate(request)))
    assert set(weights_ids(whole)) == {server.status().weights_id}
    for cut in range(len(whole) + 1):
        joined = [*whole[:cut], *resume(server, request, whole[:cut], server.status().weights_id)]
        assert completes(joined) == completes(whole), cut
        for index in range(3):
            assert streamed_tokens(joined, index) == streamed_tokens(whole, index), cut


def test_only_the_new_tokens_are_counted_as_made_here(server):
    request = generate_request(PROMPT, 10)
    earlier = list(one_by_one(server.stub.Generate(request)))[:7]
    # Once a worker has reported this call, it has reported all before it.
    server.stub.GetLoads(pb.GetLoadsRequest())
    wait_until(lambda: 'method="GetLoads"' in server.scrape())
    resumed = server.metric("rpcs_total", method="Resume", code="OK")
    list(resume(server, request, earlier))
    wait_until(lambda: server.metric("rpcs_total", method="Resume", code="OK") == resumed + 1)
    made = server.metric("tokens_total", kind="generated")
    list(resume(server, request, earlier))
    wait_until(lambda: server.metric("rpcs_total", method="Resume", code="OK") == resumed + 2)
    assert server.metric("tokens_total", kind="generated") == made + 3


def chunk(tokens, count=None, **fields):
    fields = {"prompt_tokens": 3, "completion_tokens": count or len(tokens), **fields}
    return pb.GenerateResponse(chunk={"token_ids": tokens, **fields})


@pytest.mark.parametrize(
    ("responses", "fields", "words"),
    [
        ([chunk([5]), chunk([6], 3)], {}, "responses[1] counts 3 tokens"),
        ([chunk([5]), chunk([5])], {}, "missing, repeated or out of order"),
        ([chunk([5], index=1)], {}, "has the index 1"),
        ([chunk([VOCAB_SIZE])], {}, "the vocabulary has"),
        ([chunk([5] * 5)], {}, "max_new_tokens is 4"),
        ([chunk([5], prompt_tokens=9)], {}, "for a prompt of 9 tokens"),
        ([chunk([5], cached_tokens=4)], {}, "more cached or reasoning tokens"),
        ([chunk([])], {}, "have no token"),
        ([chunk([5])], {"stream": False}, "does not stream"),
        ([chunk([5])], {"request_id": "other"}, "another request_id"),
        ([pb.GenerateResponse()], {}, "neither a chunk nor a complete"),
        ([pb.GenerateResponse(complete={}), chunk([5])], {}, "comes after the complete"),
        ([chunk([5], output_logprobs={"token_ids": [5]})], {}, "does not ask"),
        ([chunk([5], output_logprobs={"token_ids": [6]})], {}, "logprobs of other tokens"),
        (
            [chunk([5], output_logprobs={"token_ids": [5]}), chunk([6], 2)],
            {"return_logprob": True},
            "only some of their tokens",
        ),
        (
            [chunk([5, 6])],
            {"sampling": {"ignore_eos": False, "stop_token_ids": [5]}},
            "go on after one of the stop_token_ids",
        ),
        ([chunk([5])], {"sampling": {"temperature": -1}}, "temperature"),
        ([chunk([5] * 10_000_000)], {}, "bytes besides its tensors"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_responses_that_do_not_fit_reach_no_scheduler(server, responses, fields, words):
    before, request = len(server.client_requests()), generate_request(PROMPT, 4, **fields)
    code, details = failure(resume, server, request, responses, server.status().weights_id)
    assert (code, words in details) == ("INVALID_ARGUMENT", True), details
    assert len(server.client_requests()) == before


def test_what_would_not_be_exact_is_refused(server):
    own, plain = server.status().weights_id, generate_request(PROMPT, 4)
    for request, weights_id, code, words in [
        (plain, "0" * 32, "FAILED_PRECONDITION", own),
        (plain, "", "INVALID_ARGUMENT", "weights_id is empty"),
        (generate_request(lora_id="absent"), own, "FAILED_PRECONDITION", "no loaded adapter"),
        (generate_request(return_hidden_states=True), own, "FAILED_PRECONDITION", "hidden states"),
    ]:
        got, details = failure(resume, server, request, [chunk([6])], weights_id)
        assert (got, words in details) == (code, True), details
    assert weights_ids(server.stream(return_hidden_states=True)) == [""]


def test_without_the_earlier_logprobs_complete_has_none(server):
    request = generate_request(PROMPT, 4, return_logprob=True)
    *later, last = resume(server, request, [chunk([6, 7])], server.status().weights_id)
    assert [id_ for each in later for id_ in each.chunk.output_logprobs.token_ids] == [8, 9]
    assert (last.complete.output_ids, last.complete.HasField("output_logprobs")) == (
        [6, 7, 8, 9],
        False,
    )


def test_an_adapters_files_are_part_of_the_id(server):
    def load(shift):
        server.admin(calls.LoadAdapter("tuned", server.weights(shift)))
        return wait_until(lambda: weights_ids(server.stream(lora_id="tuned"))[-1])

    first, request = load(1), generate_request(PROMPT, 4, lora_id="tuned")
    assert completes(resume(server, request, [chunk([6])], first))[0].completion_tokens == 4
    server.admin(calls.UnloadAdapter("tuned"))
    assert len({first, load(2), server.status().weights_id}) == 3
    assert failure(resume, server, request, [chunk([6])], first)[0] == "FAILED_PRECONDITION"


def test_it_needs_the_key_and_a_known_id(start):
    server, key = start("--api-key", "sesame"), [("authorization", "Bearer sesame")]
    arguments = (server, generate_request(), [chunk([6])], "0" * 32)
    assert failure(resume, *arguments)[0] == "UNAUTHENTICATED"
    code, details = failure(resume, *arguments, metadata=key)
    assert (code, details) == ("UNAVAILABLE", "this replica's weights id is not known yet")


def test_a_resumed_stream_meets_a_restart_a_pause_and_an_update(start):
    server = start(script=SLOW, shift=0)
    old, request = server.wait_weights_id(), generate_request(PROMPT, 150)
    wait_until(lambda: weights_ids(server.stream())[-1])
    reader = Reader(resume(server, request, [chunk([6, 7])], old))
    wait_until(lambda: reader.responses)
    server.kill()
    assert reader.completes()[0].output_ids == expected_tokens(PROMPT, 150)

    mixed = Reader(server.wait_ready().stream(PROMPT, 900))
    wait_until(lambda: mixed.responses)
    server.admin(calls.Pause("retract"))
    waiting = Reader(resume(server, request, [chunk([6, 7])], old))
    wait_until(lambda: server.status().requests_in_flight == 2)
    server.admin(calls.UpdateWeights(server.weights(500)))
    # The operator has asked to mix weights in this replica's streams, and in no others.
    assert waiting.status() in ("FAILED_PRECONDITION", "UNAVAILABLE")
    assert not waiting.responses
    new = server.wait_weights_id()
    server.admin(calls.Continue())
    wait_until(lambda: weights_ids(mixed.responses)[-1] == new)
    assert weights_ids(mixed.responses) == [old, new]
    named_at = next(at for at, each in enumerate(mixed.responses) if weights_ids([each]) == [new])
    before = streamed_tokens(mixed.responses[:named_at])
    assert before == expected_tokens(PROMPT, len(before))
    assert mixed.responses[named_at].chunk.token_ids[-1] >= 500
