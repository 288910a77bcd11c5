"""Attention within an image, under the settings that change how a prompt is cut and cached."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.calls import failure
from tests.support.image_chats import (
    Chat,
    ask_together_and_alone,
    chats_cut_everywhere,
    check_a_cached_part_of_an_image,
    picture,
)
from tests.support.server import Server
from tests.support.vision_models import tiny_gemma3_mm, tiny_gemma4, tiny_llama4

ONE_POOL = "--disable-hybrid-swa-memory"
CASES = {
    "pages, and a pool for windows": (tiny_gemma4, 80, ("--page-size", 16)),
    "two ranks": (tiny_gemma3_mm, 24, (ONE_POOL, "--tp-size", 2)),
    "mixed chunks": (tiny_gemma3_mm, 18, (ONE_POOL, "--enable-mixed-chunk")),
}


@pytest.mark.parametrize(("model", "chunk", "flags"), CASES.values(), ids=CASES)
def test_images_give_the_answers_of_transformers(tmp_path, model, chunk, flags):
    flags += ("--enable-multimodal", "--engine-restarts", 0)
    with Server(
        tmp_path, "--model-path", model(), "--chunked-prefill-size", chunk, *flags
    ) as server:
        chats = chats_cut_everywhere(model(), chunk)
        # Its window moves on, so that the two pools hand out different slots.
        server.wait_ready().generate(tokens=300)
        # So that there are tokens to mix into the chunks.
        bystander = server.stream(tokens=1500)
        next(bystander)
        ask_together_and_alone(server, chats)
        bystander.cancel()
        check_a_cached_part_of_an_image(server, model())


def refusal_of_images(directory, model, folder, *flags):
    with Server(directory, "--model-path", folder, "--enable-multimodal", *flags) as server:
        assert server.wait_ready().generate().completion_tokens == 4
        code, details = failure(server.stub.Generate, Chat(model, picture(1)).request())
    assert code == "INVALID_ARGUMENT"
    return details


def test_a_chunk_that_cannot_hold_an_image_leaves_text_only(tmp_path):
    model = tiny_gemma3_mm()
    details = refusal_of_images(tmp_path, model, model, "--chunked-prefill-size", 8)
    assert "the 16 tokens of an image in one step, and --chunked-prefill-size allows 8" in details


def test_llama_4_without_its_tower_is_text_only(tmp_path):
    folder = shutil.copytree(tiny_llama4(), tmp_path / "model")
    index = folder / "model.safetensors.index.json"
    weights = {}
    for name in set(json.loads(index.read_text())["weight_map"].values()):
        weights |= load_file(folder / name)
        (folder / name).unlink()
    index.unlink()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert "vision tower only if" in refusal_of_images(tmp_path, tiny_llama4(), folder)
