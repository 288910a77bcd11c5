"""Whatever a client sends, the scheduler lives, and its neighbour gets the right tokens."""

import json

import grpc
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.calls import completes
from tests.support.models import distilgpt2, greedy_reference, reference_model

VOCAB = 50257
NEIGHBOUR = [464, 3139, 286]


def mostly(usual, odd):
    """One bad field refuses a request, so most must be good for any to reach the scheduler."""
    return st.integers(0, 11).flatmap(lambda roll: odd if roll == 5 else usual)


def floats(low, high):
    edges = st.sampled_from([low, high, 1e-45, 1e-30, 2e-6])
    return mostly(st.floats(low, high, width=32) | edges, st.floats(width=32))


def some(**fields):
    return st.fixed_dictionaries({}, optional=fields)


token = mostly(st.integers(0, VOCAB - 1), st.integers(0, 2**32 - 1))
int32 = st.integers(-(2**31), 2**31 - 1)
values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)
keywords = st.sampled_from(["type", "enum", "$ref", "format", "structures", "triggers", "minimum"])
objects = st.dictionaries(
    keywords, values | st.sampled_from(["string", "#", "structural_tag"]), max_size=3
)
constraints = st.one_of(
    st.just({}),
    st.fixed_dictionaries({"regex": st.text("ab[]()*|{}1\\é", max_size=6)}),
    st.fixed_dictionaries({"ebnf_grammar": st.sampled_from(['root ::= ""', "root ::= root", "x"])}),
    st.fixed_dictionaries({"json_schema": objects.map(json.dumps)}),
    st.fixed_dictionaries({"structural_tag": objects.map(json.dumps)}),
)
sampling = some(
    temperature=floats(0, 1e6),
    top_p=floats(0, 1),
    min_p=floats(0, 1),
    top_k=mostly(st.integers(-1, VOCAB + 1), int32),
    frequency_penalty=floats(-2, 2),
    presence_penalty=floats(-2, 2),
    repetition_penalty=floats(0, 2),
    n=mostly(st.integers(0, 3), st.integers(129, 2**32 - 1)),
    min_new_tokens=mostly(st.integers(0, 1), st.integers(0, 2**32 - 1)),
    stop=st.lists(st.text(min_size=1, max_size=5), max_size=2),
    stop_token_ids=st.lists(token, max_size=2),
    logit_bias=st.dictionaries(
        mostly(token.map(str), st.text(max_size=3)), floats(-1e9, 1e9), max_size=2
    ),
    stream_interval=mostly(st.integers(1, 5), int32),
    ignore_eos=st.booleans(),
    custom_params=st.dictionaries(
        st.sampled_from(["thinking_budget", "other"]), values, max_size=2
    ),
)
logprobs = st.just({}) | some(
    logprob_start_len=mostly(st.integers(-1, 4), int32),
    top_logprobs_num=mostly(st.integers(0, 5), int32),
    token_ids_logprob=st.lists(token, max_size=3),
).map(lambda fields: {"return_logprob": True, **fields})
rarities = some(
    data_parallel_rank=int32,
    lora_id=st.text(max_size=3),
    custom_logit_processor=st.text(max_size=3),
    input_embeds=st.lists(st.floats(width=32), max_size=3),
    mm_inputs=st.just({"pixel_values": {"data": b"1234", "shape": [1], "dtype": "float32"}}),
    disaggregated_params=st.just({"bootstrap_room": 1}),
)


@st.composite
def requests(draw):
    return pb.GenerateRequest(
        request_id=draw(st.sampled_from(["", "a", "ab", "HEALTH_CHECK"])),
        tokenized={
            "input_ids": draw(mostly(st.lists(token, min_size=1, max_size=12), st.just([])))
        },
        sampling_params={
            "max_new_tokens": draw(st.integers(0, 3)),
            **draw(sampling),
            **draw(constraints),
        },
        **draw(
            some(
                stream=st.booleans(),
                return_hidden_states=st.booleans(),
                require_reasoning=st.booleans(),
            )
        ),
        **draw(logprobs),
        **draw(mostly(st.just({}), rarities)),
    )


def test_no_request_kills_the_scheduler_or_hurts_another(server):
    expected = greedy_reference(reference_model(distilgpt2()), NEIGHBOUR, 4)
    outcomes = []

    @seed(2026)
    @settings(
        max_examples=60,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(requests(), min_size=4, max_size=4))
    def send(batch):
        neighbour = server.stream(NEIGHBOUR, 4)
        for request, stream in [(each, server.stub.Generate(each, timeout=60)) for each in batch]:
            try:
                assert len(completes(stream)) == (request.sampling_params.n or 1)
                outcomes.append("OK")
            except grpc.RpcError as error:
                outcomes.append(error.code().name)
            allowed = ["OK", "INVALID_ARGUMENT"]
            # Such as `root ::= root`, which compiles and admits nothing.
            if request.sampling_params.WhichOneof("constraint") and "constraint" in (
                stream.details() or ""
            ):
                allowed.append("FAILED_PRECONDITION")
            assert outcomes[-1] in allowed, (stream.details(), request)
        assert list(completes(neighbour)[0].output_ids) == expected

    send()
    assert min(outcomes.count("OK"), outcomes.count("INVALID_ARGUMENT")) > 30
