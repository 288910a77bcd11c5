"""A KV cache of 512 tokens, which requests can outgrow, under the overlap scheduler."""

import json
import os
import time

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.calls import completes, failure, outcome
from tests.support.faults import FaultyServer
from tests.support.models import greedy_reference, reference_model, tiny_gpt2
from tests.support.waiting import wait_until

POOL = 512
# `make soak` sends more, from another seed.
ROUNDS = int(os.environ.get("MIXED_ROUNDS", 25))
SEED = int(os.environ.get("MIXED_SEED", 2026))


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """By page size."""
    directory = tmp_path_factory.mktemp("pool")
    flags = ("--model-path", tiny_gpt2(), "--max-total-tokens", POOL)
    with (
        FaultyServer(directory, *flags) as unpaged,
        FaultyServer(directory, *flags, "--page-size", 16) as paged,
    ):
        yield {1: unpaged.wait_ready(), 16: paged.wait_ready()}


@pytest.fixture(params=[1, 16], ids="pages of {}".format)
def server(servers, request):
    return servers[request.param]


def test_generation_is_clipped_to_what_the_pool_admits(server):
    complete = server.generate([7] * 450, 400, timeout=30)
    assert complete.finish_reason == "length"
    assert POOL - 2 * 16 - 2 <= 450 + complete.completion_tokens < POOL


def test_a_prompt_of_the_advertised_maximum_is_served(server):
    longest = server.stub.GetModelInfo(pb.GetModelInfoRequest()).max_req_input_len
    assert longest > POOL - 3 * 16
    assert server.generate([8] * longest, 400, timeout=30).completion_tokens >= 1
    assert failure(server.stream, [8] * (longest + 1))[0] == "INVALID_ARGUMENT"


def test_requests_that_outgrow_the_pool_together_count_their_retractions(servers):
    # SGLang admits more than fits only if it can hope for an early end.
    asked = {"stream": False, "sampling": {"ignore_eos": False}}
    streams = [servers[1].stream([token] * 10, 270, **asked) for token in (5, 6)]
    assert [completes(each)[0].completion_tokens for each in streams] == [270, 270]
    wait_until(lambda: servers[1].metric("retractions_total") == 1)


@pytest.mark.parametrize(("requests", "samples"), [(32, 128), (4096, 1)])
def test_thousands_of_queued_samples_are_cancelled_at_once(servers, requests, samples):
    server = servers[1]

    def queued():
        return server.stub.GetLoads(pb.GetLoadsRequest()).aggregate.total_waiting_reqs

    server.inject(admits_nothing=True)
    streams = [server.stream(request_id="many", sampling={"n": samples}) for _ in range(requests)]
    wait_until(lambda: queued() >= 4096, 60)
    began = time.monotonic()
    server.stub.Abort(pb.AbortRequest(request_id="many"))
    wait_until(lambda: queued() < 2, 2)

    assert time.monotonic() - began < 2
    server.inject()
    for stream in streams:
        stream.cancel()
    server.wait_ready(15)


odd_text = st.sampled_from(["\ud800", "\udfff\ud800", "\U0001f600", "\u202e", "é", "a"])
subschemas = st.sampled_from([{"not": {}}, {"type": "boolean"}, {"enum": []}, False])
schemas = st.builds(lambda name, sub: {"properties": {name: sub}}, odd_text, subschemas)
constraints = st.one_of(
    st.just({}),
    st.sampled_from(["(yes|no)", r"a[^\s\S]", r"\d{2}", "é\U0001f600?"]).map(
        lambda r: {"regex": r}
    ),
    (schemas | odd_text.map(lambda text: {"const": text})).map(
        lambda schema: {"json_schema": json.dumps(schema)}
    ),
    st.just({"ebnf_grammar": 'root ::= "a" | "bb"'}),
)
options = st.fixed_dictionaries(
    {"temperature": st.sampled_from([0, 0.7]), "ignore_eos": st.booleans()},
    optional={
        "top_p": st.just(0.9),
        "top_k": st.integers(1, 3),
        "min_new_tokens": st.integers(0, 8),
        "repetition_penalty": st.sampled_from([0.5, 2]),
        "stop": st.lists(st.sampled_from(["\U0001f600", "\u202e", "e"]), max_size=2),
        "n": st.integers(1, 2),
    },
)
# Prompt tokens and new tokens: small, or together near the pool's size.
sizes = st.tuples(st.integers(1, 20), st.integers(8, 16)) | st.tuples(
    st.integers(POOL - 70, POOL), st.sampled_from([8, 400])
)
mixed_requests = st.tuples(sizes, constraints, options, st.booleans())


def test_mixed_requests_never_end_or_wedge_the_scheduler(server):
    expected = greedy_reference(reference_model(tiny_gpt2()), [464, 3139], 4)
    schedulers, outcomes = server.pids("scheduler"), set()

    @seed(SEED)
    @settings(
        max_examples=ROUNDS,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(mixed_requests, min_size=4, max_size=4))
    def send(batch):
        streams = [
            server.stream([9] * prompt, tokens, sampling=constraint | more, stream=streamed)
            for (prompt, tokens), constraint, more, streamed in batch
        ]
        neighbour = server.stream([464, 3139], 4)
        for stream in streams:
            outcomes.add(outcome(stream))
            assert outcomes <= {"OK", "INVALID_ARGUMENT", "FAILED_PRECONDITION"}, stream.details()
        assert list(completes(neighbour)[0].output_ids) == expected

    send()
    assert server.pids("scheduler") == schedulers
    assert outcomes == {"OK", "INVALID_ARGUMENT", "FAILED_PRECONDITION"}
