"""The layouts of Llama 4's and Gemma 4's images. test_validation.py has the grid of patches."""

import math
from array import array

import pytest
from msgspec.structs import replace
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.ipc.facts import Pooling, SampleImage, Tiling, Vision
from smg_grpc_servicer.ipc.work import Tensor
from tests.unit.worker.test_validation import grid, pixels, refusal, validate, validate_image

PATCH, END = 9, 8


def model(*shape, tokens=2, **fields):
    sample = SampleImage([], Tensor("float32", list(shape), b""), {}, (0, tokens))
    return Vision(shared_memory=True, image_token_id=PATCH, sample=sample, **fields)


def integers(values, *shape):
    return pb.TensorData(data=array("q", values).tobytes(), shape=shape, dtype="int64")


TILED = model(1, 3, 2, 2, fixed_size=True, tiling=Tiling(END, most_tiles=4), max_images=2)


def tiled(*tiles, end=END, shape=(3, 2, 2)):
    prompt = [
        token
        for count in tiles
        for tile in range(1, count + 1)
        for token in (PATCH, PATCH, end if tile == count else 1)
    ]
    mm_inputs = {
        "pixel_values": pixels(sum(tiles), *shape),
        "model_specific_tensors": {"patches_per_image": integers(tiles, len(tiles))},
        "mm_placeholders": [{"offset": at, "length": 2} for at in range(0, len(prompt), 3)],
    }
    facts = {"vision": TILED, "context_length": 40, "max_input_tokens": 30}
    return validate(facts, prompt=prompt, mm_inputs=mm_inputs).images


def test_the_limit_counts_images_and_not_tiles():
    assert [part.rows for part in tiled(4, 3).parts] == [1] * 7
    assert "has 3 images, under --limit-mm-data-per-request" in refusal(tiled, 1, 1, 1)


def test_leaving_out_the_ends_of_images_does_not_lift_the_limit():
    assert "has 3 images" in refusal(tiled, 4, 4, 1, end=1)


def test_a_tile_of_another_size_is_refused():
    assert "must be [3, 3, 2, 2]" in refusal(tiled, 3, shape=(3, 4, 1))


POOLED = model(1, 12, 3, pooling=Pooling(patch_size=1, side=2, is_done_before=False))
# Four columns and two rows, which make two tokens, and the padding for a third.
POSITIONS = [number for y in range(2) for x in range(4) for number in (x, y)] + [-1] * 8


def placed(vision=POOLED, name="pixel_position_ids", positions=POSITIONS, shape=(1, 12, 3), n=2):
    data = array("f", range(math.prod(shape))).tobytes()
    return validate_image(
        vision,
        pixel_values=pixels(*shape) | {"data": data},
        model_specific_tensors={name: integers(positions, 1, len(positions) // 2, 2)},
        mm_placeholders=[{"offset": 1, "length": n}],
    )


@pytest.mark.parametrize("name", ["pixel_position_ids", "image_position_ids"])
def test_positions_reach_the_model_under_its_own_name(name):
    expected = Tensor("int64", [1, 12, 2], array("q", POSITIONS).tobytes())
    assert placed(name=name).extras == {"image_position_ids": expected}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"name": "other"}, "[image_position_ids] must be integers of shape [1, 12, 2]"),
        ({"positions": POSITIONS[:16]}, "must be integers of shape [1, 12, 2]"),
        ({"positions": [-1] * 24}, "row by row"),
        ({"positions": [0] * 24}, "row by row"),
        ({"positions": POSITIONS[::-1]}, "row by row"),
        ({"positions": [2**62 - 1, *POSITIONS[1:]]}, "row by row"),
        ({"positions": [*POSITIONS[:-1], -2]}, "row by row"),
        ({"shape": (12, 3)}, "must be [1, patches, 3]"),
        ({"shape": (1, 12, 4)}, "must be [1, patches, 3]"),
        ({"shape": (2, 12, 3)}, "must be [1, patches, 3]"),
        ({"shape": (1, 10, 3)}, "a multiple of 4"),
        ({"shape": (1, 4484, 3)}, "at most 4480"),
        ({"n": 1}, "must have the lengths [2]"),
        ({"vision": replace(POOLED, most_image_tokens=1)}, "under --chunked-prefill-size"),
    ],
)
def test_malformed_patches_and_positions(changes, words):
    assert words in refusal(placed, **changes)


def test_the_routers_patches_are_joined_for_a_model_without_a_tower():
    images = placed(model(1, 3, 12, pooling=Pooling(patch_size=1, side=2, is_done_before=True)))
    assert images.pixels.shape == [1, 3, 12]
    first, second = [*range(6), *range(12, 18)], [*range(6, 12), *range(18, 24)]
    assert list(array("f", images.pixels.data)) == first + second + [0] * 12
    assert list(array("q", images.extras["image_position_ids"].data)) == [0, 0, 1, 0, -1, -1]


def test_a_tensor_that_the_model_does_not_read_stays_out_of_the_scheduler():
    extras = grid(1, 2, 4) | {"video_grid_thw": integers([7], 1)}
    assert list(validate_image(model_specific_tensors=extras).extras) == ["image_grid_thw"]


def test_a_grid_longer_than_the_towers_table_of_positions_is_refused():
    assert "4096 patches a side" in refusal(validate_image, model_specific_tensors=grid(1, 2, 8194))


def test_a_decode_server_needs_the_grids_that_its_positions_follow():
    def on_decode(prompt, **fields):
        facts = {"vision": model(4, 6, merge_size=2, **fields), "disaggregation": "decode"}
        return validate(facts, prompt=prompt)

    assert "needs mm_inputs too" in refusal(on_decode, [1, PATCH, 2], has_grid_positions=True)
    assert on_decode([1, 2], has_grid_positions=True).images is None
    assert on_decode([1, PATCH, 2]).images is None
