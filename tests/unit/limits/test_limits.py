import math
import random
import struct

import pytest
from google.protobuf.message import DecodeError
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from smg_grpc_servicer.ipc.facts import Vision
from smg_grpc_servicer.limits.copies import check_copies
from smg_grpc_servicer.rpc.request_size import check_request_size
from smg_grpc_servicer.worker.validation import validate_embed, validate_generate
from tests.scripted.engine import scripted_facts
from tests.support.calls import generate_request
from tests.unit.worker.test_validation import refusal


def validate(facts=None, **fields):
    return validate_generate(generate_request(**fields), scripted_facts(**facts or {}), 64 << 20)


def image(data, dtype="float32", size=4):
    pixels = {"data": data, "shape": [len(data) // size], "dtype": dtype}
    return {"pixel_values": pixels, "mm_placeholders": [{"offset": 0, "length": 2}]}


def test_only_tensors_and_images_may_take_a_request_past_the_parsed_limit():
    def check(**fields):
        payload = generate_request(**fields).SerializeToString()
        check_request_size(payload, pb.GenerateRequest.DESCRIPTOR, 1000)

    extra = {"model_specific_tensors": {"x": {"data": bytes(5000)}}, "image_data": [bytes(5000)]}
    check(mm_inputs=image(bytes(5000)) | extra)
    assert "the limit is 1000" in refusal(check, prompt=[1] * 1001, mm_inputs=image(bytes(5000)))
    assert refusal(check, mm_inputs={"pixel_values": {"shape": [1] * 1001}})
    with pytest.raises(DecodeError):
        check_request_size(b"\xff" * 2000, pb.GenerateRequest.DESCRIPTOR, 1000)


def test_samples_times_entries_are_bounded():
    facts, bias = {"vocab_size": 50257}, {str(token): 1 for token in range(50257)}
    check_copies(validate(facts, sampling={"logit_bias": bias, "n": 6}))
    work = validate(facts, sampling={"logit_bias": bias, "n": 128})
    assert "n of 128 repeats the 50257 entries" in refusal(check_copies, work)


@pytest.mark.parametrize(
    ("fields", "is_refused"),
    [
        ({"stream": True}, False),
        ({"stream": False, "tokens": 1}, False),
        ({"stream": False}, True),
        ({"stream": True, "sampling": {"n": 2, "stream_interval": 50}}, True),
    ],
)
def test_logprobs_are_counted_until_the_scheduler_sends_them(fields, is_refused):
    fields = {"tokens": 100, "sampling": {"n": 2}, "top_logprobs_num": 100_000} | fields
    arguments = {"facts": {"vocab_size": 100_000}, "return_logprob": True, **fields}
    assert refusal(validate, **arguments) if is_refused else validate(**arguments)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("dtype", "code"), [("float32", "f"), ("float16", "e"), ("bfloat16", "f")])
def test_pixels_must_be_finite(dtype, code, bad):
    def request(*values):
        packed = [struct.pack(code, value) for value in values]
        packed = [each[2:] for each in packed] if dtype == "bfloat16" else packed
        mm_inputs = image(b"".join(packed), dtype, len(packed[0]))
        return {"facts": {"vision": Vision(shared_memory=True)}, "mm_inputs": mm_inputs}

    assert validate(**request(0, -1.99, 65504, 1e-7))
    assert "must be finite" in refusal(validate, **request(0, bad, 1))


@pytest.mark.parametrize("pair", ["[CLS] $A [SEP] $B:1 [SEP]:1", "[CLS] $A [SEP] [SEP] $B [SEP]"])
def test_an_encoders_input_is_cut_as_its_tokenizer_cuts_it(pair):
    vocabulary = {"[CLS]": 0, "[SEP]": 1} | {f"w{n}": n for n in range(2, 40)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    framing = [("[CLS]", 0), ("[SEP]", 1)]
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", pair, framing)
    draw = random.Random(2026)
    for _ in range(300):
        limit = draw.randint(8, 20)
        lengths = [draw.randint(1, 25) for _ in range(draw.randint(1, 2))]
        texts = [" ".join(f"w{draw.randrange(2, 40)}" for _ in range(n)) for n in lengths]
        tokenizer.no_truncation()
        whole = tokenizer.encode(*texts)
        tokenizer.enable_truncation(limit)
        cut = tokenizer.encode(*texts)
        facts = scripted_facts(
            is_generation=False,
            truncates_input=True,
            max_input_tokens=limit,
            framing_token_ids=[0, 1],
            type_vocab_size=2,
        )
        request = pb.EmbedRequest(tokenized={"input_ids": whole.ids}, token_type_ids=whole.type_ids)
        work = validate_embed(request, facts)
        assert (work.input_ids, work.token_type_ids) == (cut.ids, cut.type_ids)
