import math
from array import array

import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc.facts import SampleImage, Vision
from smg_grpc_servicer.ipc.work import Tensor
from smg_grpc_servicer.worker.validation import validate_embed, validate_generate
from tests.scripted.engine import scripted_facts
from tests.support.calls import generate_request

SMALL = {"context_length": 20, "max_input_tokens": 14, "dp_size": 2}


def validate(facts=None, **fields):
    return validate_generate(
        generate_request(**fields), scripted_facts(**SMALL | (facts or {})), 1 << 16
    )


def test_top_logprobs_without_return_logprob_are_ignored():
    work = validate(top_logprobs_num=5)
    assert (work.return_logprob, work.top_logprobs_num) == (False, 0)


def refusal(check, *args, **fields):
    with pytest.raises(RequestError) as caught:
        check(*args, **fields)
    assert caught.value.code == "INVALID_ARGUMENT"
    return caught.value.message


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": []}, "input_ids is empty"),
        ({"prompt": [1000]}, "input_ids holds 1000, and token ids must be below 1000"),
        ({"prompt": [2**32 - 1]}, "must be below 1000"),
        ({"prompt": [1] * 15}, "input_ids has 15 tokens, and the limit is 14"),
        ({"request_id": "x" * 1025}, "request_id has 1025 characters, and the limit is 1024"),
        ({"return_logprob": True, "token_ids_logprob": [1000]}, "token_ids_logprob holds 1000"),
        (
            {"return_logprob": True, "top_logprobs_num": 1001},
            "top_logprobs_num must be from 0 to 1000",
        ),
        ({"return_logprob": True, "top_logprobs_num": -1}, "top_logprobs_num must be from 0"),
        (
            {"return_logprob": True, "logprob_start_len": -2},
            "logprob_start_len must be from -1 to 3",
        ),
        (
            {"return_logprob": True, "logprob_start_len": 4},
            "logprob_start_len must be from -1 to 3",
        ),
        (
            {
                "prompt": [1] * 9,
                "return_logprob": True,
                "logprob_start_len": 0,
                "top_logprobs_num": 1000,
            },
            "the limit is 8192",
        ),
        ({"token_ids_logprob": [1]}, "needs return_logprob"),
        ({"data_parallel_rank": 2}, "data_parallel_rank must be from 0 to 1"),
        ({"data_parallel_rank": -1}, "data_parallel_rank must be from 0 to 1"),
        ({"input_embeds": [1.0]}, "input_embeds is not supported"),
        ({"return_hidden_states": True}, "--enable-return-hidden-states"),
        (
            {"return_hidden_states": True, "facts": {"hidden_states": "full", "hidden_size": 512}},
            "up to 7 vectors, and the limit is 4",
        ),
        ({"custom_logit_processor": "x"}, "--enable-custom-logit-processor"),
        ({"disaggregated_params": {"bootstrap_host": "h"}}, "--disaggregation-mode"),
        (
            {"facts": {"disaggregation": "decode", "needs_bootstrap": True}},
            "needs bootstrap_host and bootstrap_room",
        ),
        ({"facts": {"is_generation": False}}, "use Embed"),
        ({"mm_inputs": {"image_urls": ["x"]}}, "a model that takes images"),
        ({"facts": {"has_tokenizer": False}, "sampling": {"stop": ["x"]}}, "--skip-tokenizer-init"),
        ({"facts": {"has_grammar": False}, "sampling": {"regex": "x"}}, "grammar backend"),
    ],
)
def test_bad_requests(fields, words):
    assert words in refusal(validate, **fields)


@pytest.mark.parametrize(
    ("field", "value", "limit"),
    [
        *(
            (field, value, "must be from")
            for field in (
                "temperature",
                "top_p",
                "min_p",
                "frequency_penalty",
                "presence_penalty",
                "repetition_penalty",
            )
            for value in (math.nan, math.inf, -3)
        ),
        ("repetition_penalty", 1e-40, "1e-06"),
        ("top_k", -2, "from -1"),
        ("n", 129, "to 128"),
        ("min_new_tokens", 5, "to 4"),
        ("stream_interval", 0, "from 1"),
        ("stop", ["x"] * 33, "limit is 32"),
        ("stop", [""], "from 1 to 1024"),
        ("stop_token_ids", [1000], "below 1000"),
        *(("logit_bias", {key: 1}, "below 1000") for key in ("1000", "-1", "x", "²", "")),
        *(("logit_bias", {"1": bias}, "1000000000") for bias in (math.nan, -math.inf, 1e30)),
        ("json_schema", "{", "not valid JSON"),
        ("json_schema", "[" * 100_000, "not valid JSON"),
        ("structural_tag", "3", "JSON object"),
        ("regex", "", "from 1"),
        ("custom_params", {"__req__": 1}, "scheduler's own"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_sampling(field, value, limit):
    message = refusal(validate, sampling={field: value})
    assert f"sampling_params.{field}" in message
    assert limit in message


def test_zeros_that_cannot_be_meant_take_their_defaults():
    work = validate_generate(
        pb.GenerateRequest(tokenized={"input_ids": [1, 2]}), scripted_facts(**SMALL), 1
    )
    expected = {
        "top_p": 1,
        "top_k": -1,
        "repetition_penalty": 1,
        "temperature": 0,
        "max_new_tokens": 18,
    }
    assert expected.items() <= work.sampling.items()
    assert (work.samples, work.dp_rank) == (1, None)


def test_zeros_that_can_be_meant_are_kept():
    work = validate(
        tokens=0, data_parallel_rank=0, sampling={"custom_params": {"budget": 3, "share": 0.5}}
    )
    assert (work.sampling["max_new_tokens"], work.dp_rank) == (0, 0)
    assert repr(sorted(work.sampling["custom_params"].values())) == "[0.5, 3]"


def test_truncation_happens_only_when_the_server_allows_it():
    assert validate({"truncates_input": True}, prompt=range(30)).input_ids == list(range(14))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "input_ids is empty"),
        (
            {"tokenized": {"input_ids": [1]}, "token_type_ids": [0, 0]},
            "one for each of the 1 tokens",
        ),
        (
            {"tokenized": {"input_ids": [1]}, "token_type_ids": [-1]},
            "token_type_ids must be from 0 to 1",
        ),
        ({"texts": ["a"], "is_cross_encoder": True}, "exactly 2"),
        ({"texts": ["a", "b" * 300], "is_cross_encoder": True}, "from 1 to 224"),
    ],
)
def test_bad_embed_requests(fields, words):
    facts = scripted_facts(**SMALL, is_generation=False, type_vocab_size=2)
    assert words in refusal(validate_embed, pb.EmbedRequest(**fields), facts)


def test_embed_on_a_generation_model():
    assert "--is-embedding" in refusal(validate_embed, pb.EmbedRequest(), scripted_facts())


def pixels(*shape, dtype="float32"):
    return {"data": bytes(4 * math.prod(shape)), "shape": shape, "dtype": dtype}


def grid(*values):
    return {
        "image_grid_thw": pb.TensorData(
            data=array("q", values).tobytes(), shape=[1, 3], dtype="int64"
        )
    }


SAMPLE = SampleImage([9], Tensor("float32", [4, 6], b""), {}, (0, 1))
GRID_MODEL = Vision(
    shared_memory=True, image_token_id=9, start_token_id=1, sample=SAMPLE, merge_size=2
)
GOOD_IMAGE = {
    "pixel_values": pixels(8, 6),
    "model_specific_tensors": grid(1, 2, 4),
    "mm_placeholders": [{"offset": 1, "length": 2}],
}


def validate_image(vision=GRID_MODEL, prompt=(1, 9, 9, 2), **changes):
    return validate({"vision": vision}, prompt=prompt, mm_inputs=GOOD_IMAGE | changes).images


def test_a_good_image():
    images = validate_image(image_data=[b"the original"])
    assert (images.pixels.shape, images.spans, images.token_id) == ([8, 6], [(1, 2)], 9)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"pixel_values": pixels(8, 6) | {"data": b"short"}},
            "has 5 bytes, and shape [8, 6] needs 192",
        ),
        ({"pixel_values": pixels(8, 6, dtype="complex")}, "dtype must be one of"),
        ({"pixel_values": pixels(8, 6, dtype="uint32")}, "must be float32"),
        ({"pixel_values": pixels(0, 6)}, "is empty"),
        ({"pixel_values": pixels()}, "from 1 to 8"),
        ({"pixel_values": pixels(6, 8)}, "must be [8, 6]"),
        ({"pixel_values": None, "image_data": [b"raw"]}, "send preprocessed pixel_values"),
        ({"video_data": [b"raw"]}, "video_data is not supported"),
        ({"model_specific_tensors": {}}, "image_grid_thw] must be integers of shape [1, 3]"),
        ({"model_specific_tensors": grid(1, 1, 8)}, "multiples of 2"),
        ({"model_specific_tensors": grid(1, -2, -4)}, "multiples of 2"),
        ({"mm_placeholders": []}, "mm_placeholders is empty"),
        ({"mm_placeholders": [{"offset": 3, "length": 2}]}, "within the prompt's 4 tokens"),
        ({"mm_placeholders": [{"offset": 1, "length": 1}]}, "must have the lengths [2]"),
        ({"prompt": (1, 9, 9, 9)}, "cover exactly"),
        ({"prompt": (1, 9, 9, 1)}, "token 1 must precede each"),
        ({"vision": Vision(shared_memory=True, sample=SAMPLE, fixed_size=True)}, "must be [4, 6]"),
    ],
)
def test_malformed_images(changes, words):
    assert words in refusal(validate_image, **changes)
