"""Every family that takes images, directly and through the real router, against transformers."""

import copy
from typing import NamedTuple

import pytest
import torch

from tests.support import vision_models as models
from tests.support.calls import completes, failure
from tests.support.faults import PLUGINS
from tests.support.image_chats import TOLERANCE, Chat, ask_in_one_batch, picture, tensor_data
from tests.support.router import Router
from tests.support.server import ROOT, Server


class Family(NamedTuple):
    build: object
    # The router knows some families only by their name.
    name: str
    # The router's own words, if it cannot send this family's images.
    refusal: str = ""
    # The router's pixels differ from transformers' by rounding.
    tolerance: float = TOLERANCE
    flags: tuple[str, ...] = ()
    # Whether a CPU runs its language model only under the plug-in.
    is_plain: bool = False


FAMILIES = (
    Family(
        models.tiny_gemma3_mm, "gemma-3", "no media spec", flags=("--disable-hybrid-swa-memory",)
    ),
    Family(models.tiny_gemma4, "gemma-4-31b"),
    Family(models.tiny_gemma4_e2b, "gemma-4-e2b"),
    Family(models.tiny_gemma4_unified, "gemma-4-12b"),
    Family(models.tiny_glm4v, "glm-4.1v", "no media spec"),
    Family(models.tiny_kimi_k25, "kimi-k2.5", is_plain=True),
    Family(models.tiny_llama4, "llama-4", tolerance=0.05),
    Family(models.tiny_llava15, "llava-1.5", tolerance=0.06),
    Family(models.tiny_qwen25_vl, "qwen2.5-vl", "'<image>' is missing from the tokenizer"),
    Family(models.tiny_qwen3_vl, "qwen3-vl"),
    Family(models.tiny_qwen3_vl_moe, "qwen3-vl-moe"),
    Family(
        models.tiny_qwen35,
        "qwen3.5",
        flags=("--mamba-radix-cache-strategy", "no_buffer", "--disable-overlap-schedule"),
        is_plain=True,
    ),
)
PLAIN_LAYERS = {"PYTHONPATH": f"{ROOT}:{PLUGINS / 'plain_layers'}"}
FLAGS = (
    "--enable-multimodal",
    "--limit-mm-data-per-request",
    '{"image": 2}',
    "--engine-restarts",
    0,
)


@pytest.fixture(scope="module", params=FAMILIES, ids=lambda family: family.name)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def server(family, tmp_path_factory):
    flags = ("--model-path", family.build(), "--served-model-name", family.name, *FLAGS)
    env = PLAIN_LAYERS if family.is_plain else {}
    with Server(tmp_path_factory.mktemp("vision"), *flags, *family.flags, env=env) as server:
        yield server.wait_ready()


def chats_of(family, seed):
    """With the images first, where the router would move them for most families."""
    sizes = ((56, 56), (56, 56), (200, 90), (70, 130))
    first, second, *pair = (picture(seed + number, *size) for number, size in enumerate(sizes))
    chats = [Chat(family.build(), *each, "What is it?") for each in ([first], [second], pair)]
    assert len({tuple(chat.tokens) for chat in chats}) == len(chats)
    return chats


def test_images_in_one_batch_with_text(family, server):
    ask_in_one_batch(server, [Chat(family.build(), "Only text"), *chats_of(family, 10)])


def test_an_image_stays_cached_when_a_second_is_added(family, server):
    first = Chat(family.build(), "One: ", picture(20, 120, 60))
    first.ask(server)
    both = Chat(family.build(), *first.parts, " Two: ", picture(21, 60, 120))
    last = first.spans()[-1]
    assert both.ask(server).cached_tokens >= last["offset"] + last["length"]


def test_through_the_router(family, server, tmp_path):
    with Router(tmp_path, f"grpc://{server.address}", "--model-path", family.build()) as router:
        router.wait_ready()
        for chat in chats_of(family, 50):
            if family.refusal:
                status, body = chat.refusal_of(router, family.name)
                assert (status, family.refusal in body) == (400, True)
            else:
                chat.ask_through(router, family.name, family.tolerance)


def test_a_third_image_is_over_the_limit(family, server):
    request = Chat(family.build(), *map(picture, range(3))).request()
    code, details = failure(server.stub.Generate, request)
    assert (code, "has 3 images" in details) == ("INVALID_ARGUMENT", True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_pixels_of_half_the_size(family, server, dtype):
    chat = Chat(family.build(), str(dtype), picture(40))
    halved = chat.inputs["pixel_values"].to(dtype)
    outputs = []
    for pixels in (halved, halved.float()):
        request = chat.request()
        request.mm_inputs.pixel_values.CopyFrom(tensor_data(pixels))
        outputs.append(list(completes(server.stub.Generate(request))[0].output_ids))
    assert outputs[0] == outputs[1]


def misshapen(tensor):
    yield from (tensor[None], tensor.flatten(), tensor[1:], torch.cat([tensor, tensor]))
    yield from (tensor[..., 1:], tensor.flatten(0, 1).transpose(0, -1))
    yield tensor.long() if tensor.is_floating_point() else tensor.float()
    if not tensor.is_floating_point():
        yield from (tensor * 0, -tensor, tensor + 2**40)


def test_no_tensor_crashes_the_scheduler(family, server):
    chat = Chat(family.build(), picture(60, 200, 90), picture(61))
    good, bad = chat.request(), []

    def changed():
        bad.append(copy.deepcopy(good))
        return bad[-1].mm_inputs

    changed().ClearField("pixel_values")
    for pixels in misshapen(chat.inputs["pixel_values"]):
        changed().pixel_values.CopyFrom(tensor_data(pixels))
    for name in good.mm_inputs.model_specific_tensors:
        del changed().model_specific_tensors[name]
        for tensor in misshapen(chat.inputs[name]):
            changed().model_specific_tensors[name].CopyFrom(tensor_data(tensor))
    changed().mm_placeholders.pop()
    changed().mm_placeholders[0].length -= 1
    assert {failure(server.stub.Generate, each)[0] for each in bad} == {"INVALID_ARGUMENT"}

    for name in ("video_grid_thw", "image_sizes", "aspect_ratios", "modality", "offsets"):
        good.mm_inputs.model_specific_tensors[name].CopyFrom(tensor_data(torch.tensor([7])))
    chat.check(server.stub.Generate(good))


def test_minimax_m3_with_one_image_at_a_time(tmp_path):
    """In transformers its tower lets a request's images see each other, and in SGLang not."""
    folder = models.tiny_minimax_m3()
    # The router enlarges an image with a side below 112, and transformers does not.
    chats = [
        Chat(folder, each, "What is it?") for each in (picture(1, 112, 112), picture(2, 400, 180))
    ]
    # Its tower asserts bfloat16, in which no comparison would be close.
    env = PLAIN_LAYERS | {"PYTHONOPTIMIZE": "1"}
    with Server(tmp_path, "--model-path", folder, *FLAGS, env=env) as server:
        chats[0].ask(server.wait_ready())
        with Router(tmp_path, f"grpc://{server.address}", "--model-path", folder) as router:
            chats[1].ask_through(router.wait_ready())
