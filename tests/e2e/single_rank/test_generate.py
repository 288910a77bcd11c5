import json
import re

import pytest
import torch
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.calls import chunks, completes, failure, generate_request, streamed_tokens
from tests.support.models import decode, distilgpt2, encode, greedy_reference, reference_model
from tests.support.server import run_cli
from tests.support.traces import TRACE_ID, TRACEPARENT, attributes_of
from tests.support.waiting import wait_until

PROMPT = "The capital of France is"


def reference(prompt, count):
    return greedy_reference(reference_model(distilgpt2()), encode(prompt), count)


def reference_pass(ids):
    with torch.no_grad():
        return reference_model(distilgpt2())(torch.tensor([ids]), output_hidden_states=True)


def running_requests(server):
    return server.stub.GetLoads(pb.GetLoadsRequest()).aggregate.total_reqs


@pytest.mark.parametrize("prompt", [PROMPT, "def main():", "Once upon a time, " * 5])
def test_greedy_tokens_equal_those_of_transformers(server, prompt):
    expected = reference(prompt, 12)
    streamed = list(server.stream(encode(prompt), 12))
    assert streamed_tokens(streamed) == list(streamed[-1].complete.output_ids) == expected
    assert len(streamed) > 2
    (whole,) = server.stream(encode(prompt), 12, stream=False)
    assert list(whole.complete.output_ids) == expected
    assert whole.complete.prompt_tokens == len(encode(prompt))
    assert whole.complete.cached_tokens > 0


def test_the_generate_command_prints_text(server):
    result = run_cli(
        "generate", PROMPT, "--address", server.address, "--temperature", 0, "--max-tokens", 8
    )
    assert result.stdout == PROMPT + decode(reference(PROMPT, 8)) + "\n"


def test_samples_run_side_by_side_and_differ(server):
    responses = list(server.stream(encode(PROMPT), 12, sampling={"n": 3, "temperature": 1.5}))
    done = completes(responses)
    assert [complete.index for complete in done] == [0, 1, 2]
    assert all(streamed_tokens(responses, each.index) == list(each.output_ids) for each in done)
    assert len({tuple(each.output_ids) for each in done}) == 3
    first_end = next(i for i, response in enumerate(responses) if response.HasField("complete"))
    assert {response.chunk.index for response in responses[:first_end]} == {0, 1, 2}


def test_every_kind_of_logprob_equals_that_of_transformers(server):
    prompt, asked = encode(PROMPT), [11, 13]
    options = {"logprob_start_len": 0, "top_logprobs_num": 3, "token_ids_logprob": asked}
    responses = list(server.stream(prompt, 4, return_logprob=True, **options))
    (complete,) = completes(responses)
    ids = [*prompt, *complete.output_ids]
    table = reference_pass(ids).logits[0].log_softmax(-1)
    expected = [float(table[position, token]) for position, token in enumerate(ids[1:])]
    given, made = complete.input_logprobs, complete.output_logprobs
    assert list(given.token_ids) == prompt
    assert not given.token_logprobs[0].HasField("value")
    values = [each.value for each in given.token_logprobs[1:]] + list(made.token_logprobs)
    assert values == pytest.approx(expected, abs=1e-3)
    tops = [list(top.token_ids) for top in [*given.top_logprobs[1:], *made.top_logprobs]]
    assert tops == table[:-1].topk(3).indices.tolist()
    for row, logprobs in zip(made.token_ids_logprobs, table[len(prompt) - 1 : -1], strict=True):
        assert list(row.values) == pytest.approx(logprobs[asked].tolist(), abs=1e-3)
    first, *later = chunks(responses)
    assert first.input_logprobs == given
    assert not any(chunk.HasField("input_logprobs") for chunk in later)
    assert all(chunk.output_logprobs.token_ids == chunk.token_ids for chunk in chunks(responses))


def test_scoring_gives_one_row_and_no_token(server):
    prompt = encode(PROMPT)
    complete = server.generate(
        prompt, 0, stream=False, return_logprob=True, token_ids_logprob=[11, 13]
    )
    assert not complete.output_ids
    (row,) = complete.output_logprobs.token_ids_logprobs
    expected = reference_pass(prompt).logits[0, -1].log_softmax(-1)[[11, 13]]
    assert list(row.values) == pytest.approx(expected.tolist(), abs=1e-3)


def test_scoring_beside_a_request_that_generates_gives_what_it_gives_alone(server):
    def score():
        options = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [11]}
        return server.stream([464, 3616], 0, **options)

    alone = completes(score())[0].output_logprobs
    with server.frozen("scheduler"):
        streams = [server.stream([13, 14], 2), score()]
        wait_until(lambda: server.status().requests_in_flight == 2)
    beside = completes(streams[1])[0].output_logprobs
    assert (list(beside.token_logprobs), list(beside.token_ids)) == ([], [])
    for rows in ("top_logprobs", "token_ids_logprobs"):
        for got, wanted in zip(getattr(beside, rows), getattr(alone, rows), strict=True):
            assert got.token_ids == wanted.token_ids
            assert list(got.values) == pytest.approx(list(wanted.values), abs=1e-3)


@pytest.mark.parametrize("count", [30, 90])
def test_an_abort_returns_every_token_of_an_unstreamed_request(server, count):
    unstreamed = server.stream(encode(PROMPT), 1000, stream=False, request_id="mine")
    wait_until(lambda: running_requests(server) == 1)
    later = server.generate(encode(PROMPT), count)
    server.stub.Abort(pb.AbortRequest(request_id="mine"))
    (complete,) = completes(unstreamed)
    assert (complete.finish_reason, complete.output_ids[:count]) == ("abort", later.output_ids)


def test_hidden_states_equal_those_of_transformers(server):
    prompt = encode("Zebras hum quietly")
    complete = server.generate(prompt, 3, return_hidden_states=True)
    expected = reference_pass([*prompt, *complete.output_ids[:-1]]).hidden_states[-1][0]
    assert [state.position for state in complete.all_hidden_states] == list(range(len(expected)))
    for state in complete.all_hidden_states:
        assert list(state.values) == pytest.approx(expected[state.position].tolist(), abs=1e-2)


def test_stops(server):
    expected = reference(PROMPT, 6)
    word = decode(expected[3:4])
    by_text = server.generate(encode(PROMPT), 20, sampling={"stop": [word]})
    assert (by_text.finish_reason, by_text.matched_stop_str) == ("stop", word)
    by_id = server.generate(
        encode(PROMPT), 20, sampling={"stop_token_ids": [expected[1]], "ignore_eos": False}
    )
    assert (list(by_id.output_ids), by_id.matched_token_id) == (expected[:2], expected[1])


def test_bias_and_minimum_length(server):
    end_of_text = 50256
    sampling = {"logit_bias": {str(end_of_text): 100}, "ignore_eos": False}
    assert list(server.generate(sampling=sampling).output_ids) == [end_of_text]
    assert (
        server.generate(tokens=9, sampling={**sampling, "min_new_tokens": 3}).completion_tokens == 4
    )


SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "<a>b</a>"}}


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[0-9]{3}-(yes|no)"}, r"[0-9]{3}-(yes|no)"),
        ({"ebnf_grammar": 'root ::= "left" | "right"'}, "left|right"),
        ({"json_schema": json.dumps(SCHEMA)}, r'\s*\{\s*"ok"\s*:\s*(true|false)\s*\}'),
        ({"structural_tag": json.dumps(TAG)}, "<a>b</a>"),
    ],
)
def test_constraints(server, constraint, pattern):
    sampling = {**constraint, "ignore_eos": False, "frequency_penalty": 2}
    assert re.fullmatch(
        pattern, decode(server.generate(encode(PROMPT), 60, sampling=sampling).output_ids)
    )


def test_a_grammar_that_does_not_compile_is_the_clients_fault(server):
    assert failure(server.stream, sampling={"regex": "(unclosed"})[0] == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "(" * 130_000 + "a" + ")" * 130_000},
        {"type": "string", "pattern": "a" + "{1}" * 87_000},
    ],
    ids=["nested groups", "stacked repeats"],
)
def test_a_deep_grammar_does_not_overflow_the_schedulers_stack(server, schema):
    complete = server.generate(tokens=8, sampling={"json_schema": json.dumps(schema)})
    assert decode(complete.output_ids).startswith('"a"')


def test_reasoning_tokens_are_counted_when_asked(server):
    assert server.generate(tokens=5, require_reasoning=True).reasoning_tokens == 5
    assert server.generate(tokens=5).reasoning_tokens == 0


def test_sglangs_spans_lie_below_the_requests_own(server, collector):
    list(server.stub.Generate(generate_request(request_id="traced"), metadata=[TRACEPARENT]))

    def spans():
        return {each.span_id: each for each in collector.spans if each.trace_id.hex() == TRACE_ID}

    own = collector.of_request("traced")
    assert attributes_of(own)["gen_ai.request.model"] == server.status().model
    wait_until(lambda: "prefill_forward" in {each.name for each in spans().values()}, 30)
    wait_until(lambda: own.span_id in {each.parent_span_id for each in spans().values()}, 30)


def test_a_request_that_does_not_stream_has_a_first_token_and_a_queue_time(server):
    def totals():
        names = ("time_to_first_output", "queue_time", "e2e_request_latency")
        return [server.metric(f"{name}_seconds_sum") for name in names]

    wait_until(lambda: server.metric("requests_in_flight") == 0)
    before = totals()
    server.generate(tokens=45, stream=False)
    wait_until(lambda: totals()[2] > before[2])
    first, queued, whole = (now - then for now, then in zip(totals(), before, strict=True))
    assert 0 < queued < first < whole / 2


@pytest.mark.parametrize("how", ["abort", "cancel", "deadline"])
def test_work_stops_in_the_scheduler(server, how):
    stream = server.stream(tokens=1000, request_id="req-1", timeout=2 if how == "deadline" else 60)
    next(stream)
    wait_until(lambda: running_requests(server) == 1)
    if how == "abort":
        server.stub.Abort(pb.AbortRequest(request_id="req-1"))
        assert completes(stream)[0].finish_reason == "abort"
    elif how == "cancel":
        stream.cancel()
    else:
        assert failure(list, stream)[0] == "DEADLINE_EXCEEDED"
    # The 1,000 tokens would take five times as long.
    wait_until(lambda: running_requests(server) == 0, 5)


def test_ids_cannot_hurt_each_other(server):
    names = ["req-1", "req-10", "twin", "twin", "HEALTH_CHECK_1", ""]
    streams = [server.stream(encode(PROMPT), 30, request_id=name) for name in names]
    next(streams[0])
    server.stub.Abort(pb.AbortRequest(request_id="req-1"))
    assert failure(server.stub.Abort, pb.AbortRequest())[0] == "INVALID_ARGUMENT"
    ends = [completes(stream)[0] for stream in streams]
    assert [end.finish_reason for end in ends] == ["abort", *["length"] * 5]
    assert all(list(end.output_ids) == reference(PROMPT, 30) for end in ends[1:2])


def test_the_longest_prompt_is_served_and_one_more_token_is_refused(server):
    limit = server.stub.GetModelInfo(pb.GetModelInfoRequest()).max_req_input_len
    assert failure(server.stream, [7] * (limit + 1))[0] == "INVALID_ARGUMENT"
    complete = server.generate([7] * limit, 500)
    assert complete.finish_reason == "length"
    assert limit < limit + complete.completion_tokens <= 1024


def test_a_full_queue_refuses_with_a_retryable_status(server):
    assert failure(server.stream, [9] * 60, sampling={"n": 100}) == (
        "RESOURCE_EXHAUSTED",
        "The request queue is full.",
    )
    wait_until(lambda: running_requests(server) == 0)
