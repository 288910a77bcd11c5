"""Validates preprocessed images. A tensor of the wrong shape crashes a scheduler mid-batch."""

import math
from array import array

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import invalid
from smg_grpc_servicer.ipc.facts import EngineFacts, SampleImage, Vision
from smg_grpc_servicer.ipc.work import ImagePart, Images, Tensor
from smg_grpc_servicer.limits.checks import check_range, check_size

_ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int64": 8, "uint32": 4}
_INTEGER_TYPECODES = {"int64": "q", "uint32": "I"}
# The top byte of a value has its sign and the high bits of its exponent.
_NOT_FINITE_TOP_BYTES = {
    "float32": b"\x7f\xff",
    "bfloat16": b"\x7f\xff",
    "float16": b"\x7c\x7d\x7e\x7f\xfc\xfd\xfe\xff",
}
_RAW_MEDIA = ("image_urls", "video_urls", "audio_urls", "video_data", "audio_data")
_MAX_DIMENSIONS = 8
_MAX_EXTRA_TENSORS = 32
# The scheduler would take these in place of the pixels, or as its own bookkeeping.
_RESERVED_PREFIXES = ("_", "precomputed")


def validate_images(
    request: pb.GenerateRequest | pb.EmbedRequest, ids: list[int], facts: EngineFacts
) -> Images | None:
    inputs = request.mm_inputs
    if not request.HasField("mm_inputs") or not inputs.ListFields():
        return None
    if facts.vision is None:
        raise invalid(facts.text_only_reason or "mm_inputs needs a model that takes images")
    if (most := facts.vision.max_images) is not None:
        unit = "images, under --limit-mm-data-per-request"
        check_size("mm_inputs.mm_placeholders", len(inputs.mm_placeholders), most, unit)
    _refuse_raw_media(inputs)
    check_size(
        "mm_inputs.model_specific_tensors", len(inputs.model_specific_tensors), _MAX_EXTRA_TENSORS
    )
    for name in inputs.model_specific_tensors:
        if not name.isidentifier() or name.startswith(_RESERVED_PREFIXES):
            raise invalid(f"mm_inputs.model_specific_tensors cannot be named {name[:40]!r}")
    token_id = inputs.im_token_id if inputs.HasField("im_token_id") else facts.vision.image_token_id
    if token_id is not None:
        check_range("mm_inputs.im_token_id", token_id, 0, facts.vocab_size - 1)
    images = Images(
        pixels=_tensor("mm_inputs.pixel_values", inputs.pixel_values),
        extras={
            name: _tensor(f"mm_inputs.model_specific_tensors[{name}]", tensor)
            for name, tensor in inputs.model_specific_tensors.items()
        },
        spans=_spans(inputs, len(ids)),
        token_id=token_id,
    )
    if images.pixels.dtype in _INTEGER_TYPECODES:
        raise invalid("mm_inputs.pixel_values.dtype must be float32, float16 or bfloat16")
    if facts.vision.sample is not None:
        _check_against_model(images, ids, facts.vision, facts.vision.sample)
    return images


def _refuse_raw_media(inputs: pb.MultimodalInputs) -> None:
    # The router sends the original bytes beside the tensors made from them.
    unused_bytes = ("image_data",) if not inputs.HasField("pixel_values") else ()
    for name in (*_RAW_MEDIA, *unused_bytes):
        if getattr(inputs, name):
            raise invalid(f"mm_inputs.{name} is not supported: send preprocessed pixel_values")
    if any(modality not in ("image", "multi-images") for modality in inputs.modalities):
        raise invalid("mm_inputs.modalities can only be image")


def _tensor(field: str, tensor: pb.TensorData) -> Tensor:
    if tensor.dtype not in _ITEM_BYTES:
        raise invalid(f"{field}.dtype must be one of {', '.join(_ITEM_BYTES)}")
    check_range(f"the number of dimensions in {field}.shape", len(tensor.shape), 1, _MAX_DIMENSIONS)
    shape, data = list(tensor.shape), tensor.data
    if 0 in shape:
        raise invalid(f"{field}.shape {shape} is empty")
    needed = math.prod(shape) * _ITEM_BYTES[tensor.dtype]
    if len(data) != needed:
        raise invalid(f"{field}.data has {len(data)} bytes, and shape {shape} needs {needed}")
    if tensor.dtype in _NOT_FINITE_TOP_BYTES:
        size = _ITEM_BYTES[tensor.dtype]
        top_bytes = data[size - 1 :: size]
        if any(byte in top_bytes for byte in _NOT_FINITE_TOP_BYTES[tensor.dtype]):
            raise invalid(f"{field}.data must be finite, and below 2^127")
    return Tensor(tensor.dtype, shape, data)


def _spans(inputs: pb.MultimodalInputs, prompt_tokens: int) -> list[tuple[int, int]]:
    if not inputs.mm_placeholders:
        raise invalid("mm_inputs.mm_placeholders is empty, and needs a range for each image")
    end = 0
    for span in inputs.mm_placeholders:
        if not span.length or span.offset < end or span.offset + span.length > prompt_tokens:
            raise invalid(
                "mm_inputs.mm_placeholders must be non-empty ranges, in order, "
                f"within the prompt's {prompt_tokens} tokens"
            )
        end = span.offset + span.length
    return [(span.offset, span.length) for span in inputs.mm_placeholders]


def _check_against_model(
    images: Images, ids: list[int], vision: Vision, sample: SampleImage
) -> None:
    if vision.merge_size is not None:
        rows, lengths = _grid_sizes(images, vision.merge_size)
    elif vision.fixed_size:
        rows = [sample.pixels.shape[0]] * len(images.spans)
        lengths = [sample.span[1]] * len(images.spans)
    else:
        # Tiling differs from model to model, so nothing more can be told from one sample.
        return
    shape = [sum(rows), *sample.pixels.shape[1:]]
    if images.pixels.shape != shape:
        raise invalid(f"mm_inputs.pixel_values.shape must be {shape}, not {images.pixels.shape}")
    if [length for _, length in images.spans] != lengths:
        raise invalid(f"mm_inputs.mm_placeholders must have the lengths {lengths[:16]}")
    if vision.merge_size is not None:
        _check_image_tokens(images, ids, vision)
    # Apart, an image stays cached when a later one is added.
    if all(tensor.shape[0] == len(rows) for tensor in images.extras.values()):
        images.parts = [ImagePart(count) for count in rows]


def _grid_sizes(images: Images, merge: int) -> tuple[list[int], list[int]]:
    """The patches and the tokens of each image."""
    field = "mm_inputs.model_specific_tensors[image_grid_thw]"
    grid = images.extras.get("image_grid_thw")
    shape = [len(images.spans), 3]
    if grid is None or grid.shape != shape or grid.dtype not in _INTEGER_TYPECODES:
        raise invalid(f"{field} must be integers of shape {shape}")
    values = array(_INTEGER_TYPECODES[grid.dtype], grid.data)
    patches = []
    for frames, height, width in zip(values[::3], values[1::3], values[2::3], strict=True):
        if frames != 1 or min(height, width) < 1 or height % merge or width % merge:
            raise invalid(f"{field} rows must be 1, then two positive multiples of {merge}")
        patches.append(height * width)
    return patches, [count // merge**2 for count in patches]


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
