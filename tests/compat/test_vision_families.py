"""Tiny random vision models whose own padding cannot take a router's tensors."""

import pytest
import torch
from PIL import Image
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.calls import completes, failure, generate_request
from tests.support.server import Server
from tests.support.vision_models import tiny_gemma3, tiny_llava, tiny_pixtral

TOKENS = 5


def ask(folder, *colours):
    """A request with these images, and the tokens that transformers gives for it."""
    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32").eval()
    inputs = processor(
        text=["Look: " + f"{processor.image_token} and " * len(colours)],
        images=[[Image.new("RGB", (40, 40), colour) for colour in colours]],
        return_tensors="pt",
    )
    # With these, Gemma 3 attends both ways within an image. Of SGLang's backends only Triton does.
    inputs.pop("token_type_ids", None)
    with torch.no_grad():
        expected = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, -TOKENS:]
    ids, pixels = inputs["input_ids"][0].tolist(), inputs["pixel_values"].numpy()
    positions = [at for at, token in enumerate(ids) if token == model.config.image_token_id]
    length = len(positions) // len(colours)
    mm_inputs = pb.MultimodalInputs(
        pixel_values=pb.TensorData(data=pixels.tobytes(), shape=pixels.shape, dtype="float32"),
        mm_placeholders=[{"offset": at, "length": length} for at in positions[::length]],
    )
    return generate_request(ids, TOKENS, mm_inputs=mm_inputs), expected.tolist()


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Started together, since a start keeps only one core busy."""
    directory = tmp_path_factory.mktemp("families")
    limit = ("--limit-mm-data-per-request", '{"image": 2}')
    with (
        Server(directory, "--model-path", tiny_llava(), *limit) as llava,
        Server(directory, "--model-path", tiny_gemma3(), *limit, "--enable-multimodal") as gemma3,
        Server(directory, "--model-path", tiny_pixtral()) as pixtral,
    ):
        yield {tiny_llava: llava, tiny_gemma3: gemma3, tiny_pixtral: pixtral}


@pytest.mark.parametrize("model", [tiny_llava, tiny_gemma3])
def test_images_give_the_tokens_of_transformers(servers, model):
    asked = [ask(model(), *colours) for colours in (["red"], ["blue"], ["red", "green"])]
    assert len({tuple(expected) for _, expected in asked}) == 3
    server = servers[model].wait_ready()
    assert "image" in server.status().warmup.workers[0].steps_run
    answers = [completes(server.stub.Generate(request))[0] for request, _ in asked]
    assert [list(each.output_ids) for each in answers] == [expected for _, expected in asked]
    first = asked[2][0].mm_inputs.mm_placeholders[0]
    assert answers[2].cached_tokens >= first.offset + first.length

    code, details = failure(server.stub.Generate, ask(model(), "red", "red", "red")[0])
    assert (code, "--limit-mm-data-per-request" in details) == ("INVALID_ARGUMENT", True)
    args = server.stub.GetServerInfo(pb.GetServerInfoRequest()).server_args
    assert (args["mm_item_limits"], args["supports_vision"]) == ("image=2", True)


def test_a_family_that_we_cannot_serve_is_text_only_and_says_so(servers):
    reason = "this server cannot pass images to LlavaForConditionalGeneration"
    server = servers[tiny_pixtral].wait_ready()
    assert server.generate().completion_tokens == 4
    assert f"WARNING serving text only: {reason}" in server.log
    assert not server.stub.GetModelInfo(pb.GetModelInfoRequest()).supports_vision
    request, _ = ask(tiny_llava(), "red")
    assert failure(server.stub.Generate, request) == ("INVALID_ARGUMENT", reason)
