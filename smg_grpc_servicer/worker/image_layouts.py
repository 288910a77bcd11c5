"""Checks a request's tensors against the layout that the model's family takes.

Each layout leaves the images with only the tensors that the model reads, under the model's names,
and in parts that the prefix cache tells apart: an image stays cached when a later one is added.
"""

import itertools
import math
from array import array

from smg_grpc_servicer.errors import invalid
from smg_grpc_servicer.ipc.facts import Pooling, SampleImage, Tiling, Vision
from smg_grpc_servicer.ipc.work import ImagePart, Images, Tensor

INTEGER_TYPECODES = {"int64": "q", "uint32": "I"}
# Gemma 4's largest budget. Its tower attends over the padding too, so that costs memory.
_MOST_POOLED_TOKENS = 1120
_GRIDS, _POSITIONS = "image_grid_thw", "image_position_ids"
# What the router calls them, for Kimi and for Gemma 4.
_ROUTERS_NAMES = {"grid_thws": _GRIDS, "pixel_position_ids": _POSITIONS}


def fit_to_model(images: Images, ids: list[int], vision: Vision, sample: SampleImage) -> None:
    images.extras = {_ROUTERS_NAMES.get(name, name): each for name, each in images.extras.items()}
    if vision.merge_size is not None:
        _fit_grids(images, vision.merge_size, vision.longest_side, sample)
        _check_image_tokens(images, ids, vision)
    elif vision.pooling is not None:
        _fit_positions(images, vision.pooling, sample)
    else:
        _fit_one_size(images, sample)


def count_tiled_images(spans: list[tuple[int, int]], ids: list[int], tiling: Tiling) -> int:
    """Each range is one tile. The prompt says where an image ends."""
    after = (ids[offset + length : offset + length + 1] for offset, length in spans)
    ends = sum(token == [tiling.end_token_id] for token in after)
    return max(ends, math.ceil(len(spans) / tiling.most_tiles))


def _fit_one_size(images: Images, sample: SampleImage) -> None:
    """Each range is an image or a tile of the sample's size."""
    count, (rows, *rest) = len(images.spans), sample.pixels.shape
    _check_sizes(images, [rows * count, *rest], [sample.span[1]] * count)
    images.extras, images.parts = {}, [ImagePart(rows) for _ in range(count)]


def _fit_grids(images: Images, merge: int, longest_side: int, sample: SampleImage) -> None:
    name = _GRIDS
    values = _integers(images, name, [len(images.spans), 3])
    patches = []
    for frames, height, width in zip(values[::3], values[1::3], values[2::3], strict=True):
        if frames != 1 or min(height, width) < 1 or height % merge or width % merge:
            raise invalid(f"{_field(name)} rows must be 1, then two positive multiples of {merge}")
        if max(height, width) > longest_side:
            raise invalid(f"{_field(name)} can have at most {longest_side} patches a side")
        patches.append(height * width)
    shape = [sum(patches), *sample.pixels.shape[1:]]
    _check_sizes(images, shape, [count // merge**2 for count in patches])
    images.extras = {name: images.extras[name]}
    images.parts = [ImagePart(count) for count in patches]


def _check_image_tokens(images: Images, ids: list[int], vision: Vision) -> None:
    """These models find their images in the prompt by the token, not by the ranges."""
    token, start = vision.image_token_id, vision.start_token_id
    if start is not None:
        marked = sum(offset > 0 and ids[offset - 1] == start for offset, _ in images.spans)
        if not marked == len(images.spans) == ids.count(start):
            raise invalid(f"token {start} must precede each of mm_inputs.mm_placeholders, only")
    if token is None:
        return
    inside = sum(ids[offset : offset + length].count(token) for offset, length in images.spans)
    covered = sum(length for _, length in images.spans)
    if images.token_id != token or not inside == covered == ids.count(token):
        raise invalid(f"mm_inputs.mm_placeholders must cover exactly the prompt's tokens {token}")


def _fit_positions(images: Images, pooling: Pooling, sample: SampleImage) -> None:
    """Each image is a padded row of patches, with the column and the row of each."""
    count, shape = len(images.spans), images.pixels.shape
    is_pooled = pooling.is_done_before and shape[-1] == sample.pixels.shape[-1]
    # The patches along the side of one token, and the numbers in a patch.
    side = 1 if is_pooled else pooling.side
    values = 3 * (pooling.patch_size * pooling.side // side) ** 2
    most = _MOST_POOLED_TOKENS * side**2
    if len(shape) != 3 or shape[::2] != [count, values] or shape[1] % side**2 or shape[1] > most:
        raise invalid(
            f"mm_inputs.pixel_values.shape must be [{count}, patches, {values}], where the patches "
            f"are a multiple of {side**2} and at most {most}, not {shape}"
        )
    positions, patches = _integers(images, _POSITIONS, [count, shape[1], 2]), shape[1]
    sizes = [
        _size_of(positions[2 * patches * index : 2 * patches * (index + 1)], side)
        for index in range(count)
    ]
    _check_sizes(images, shape, [columns * rows // side**2 for columns, rows in sizes])
    images.extras = {_POSITIONS: images.extras[_POSITIONS]}
    images.parts = [ImagePart(1) for _ in range(count)]
    if pooling.is_done_before and not is_pooled:
        _pool(images, sizes, pooling)


def _size_of(positions: "array[int]", side: int) -> tuple[int, int]:
    """The columns and rows of one image's patches."""
    columns, rows, patches = max(positions[::2]) + 1, max(positions[1::2]) + 1, len(positions) // 2
    fits = min(columns, rows) > 0 and columns * rows <= patches
    if not fits or columns % side or rows % side or positions != _positions(columns, rows, patches):
        raise invalid(
            f"{_field(_POSITIONS)} must go row by row over a grid whose sides are multiples of "
            f"{side}, and then be -1"
        )
    return columns, rows


def _positions(columns: int, rows: int, patches: int) -> "array[int]":
    used = [number for y in range(rows) for x in range(columns) for number in (x, y)]
    return array("q", used + [-1] * (2 * patches - len(used)))


def _pool(images: Images, sizes: list[tuple[int, int]], pooling: Pooling) -> None:
    """Joins each square of patches into one. The router leaves that to the model, as for all
    of Gemma 4, but the model without a tower expects it of the processor."""
    (count, patches, values), side = images.pixels.shape, pooling.side
    data, tokens = memoryview(images.pixels.data), patches // side**2
    patch = len(data) // (count * patches)
    line = patch // pooling.patch_size
    pieces: list[bytes | memoryview] = []
    positions = array("q")
    for index, (columns, rows) in enumerate(sizes):
        # Where each line of a square's pixels starts, from the square's first patch.
        lines = itertools.product(range(side), range(pooling.patch_size), range(side))
        starts = [(y * columns + x) * patch + number * line for y, number, x in lines]
        for top, left in itertools.product(range(0, rows, side), range(0, columns, side)):
            square = data[(index * patches + top * columns + left) * patch :]
            pieces.append(b"".join([square[start : start + line] for start in starts]))
        pieces.append(bytes((patches - columns * rows) * patch))
        positions += _positions(columns // side, rows // side, tokens)
    images.pixels = Tensor(images.pixels.dtype, [count, tokens, values * side**2], b"".join(pieces))
    images.extras = {_POSITIONS: Tensor("int64", [count, tokens, 2], positions.tobytes())}


def _check_sizes(images: Images, shape: list[int], lengths: list[int]) -> None:
    if images.pixels.shape != shape:
        raise invalid(f"mm_inputs.pixel_values.shape must be {shape}, not {images.pixels.shape}")
    if [length for _, length in images.spans] != lengths:
        raise invalid(f"mm_inputs.mm_placeholders must have the lengths {lengths[:16]}")


def _integers(images: Images, name: str, shape: list[int]) -> "array[int]":
    tensor = images.extras.get(name)
    if tensor is None or tensor.shape != shape or tensor.dtype not in INTEGER_TYPECODES:
        raise invalid(f"{_field(name)} must be integers of shape {shape}")
    return array(INTEGER_TYPECODES[tensor.dtype], tensor.data)


def _field(name: str) -> str:
    return f"mm_inputs.model_specific_tensors[{name}]"
