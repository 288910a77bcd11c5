"""Validates preprocessed images. A tensor of the wrong shape crashes a scheduler mid-batch."""

import math

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import invalid
from smg_grpc_servicer.ipc.facts import EngineFacts, Vision
from smg_grpc_servicer.ipc.work import Images, Tensor
from smg_grpc_servicer.limits.checks import check_range, check_size
from smg_grpc_servicer.worker.image_layouts import (
    INTEGER_TYPECODES,
    count_tiled_images,
    fit_to_model,
)

_ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int64": 8, "uint32": 4}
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
        if facts.disaggregation == "decode" and facts.vision is not None:
            _refuse_images_without_grids(ids, facts.vision)
        return None
    if facts.vision is None:
        raise invalid(facts.text_only_reason or "mm_inputs needs a model that takes images")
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
    _check_limits(images.spans, ids, facts.vision)
    if images.pixels.dtype in INTEGER_TYPECODES:
        raise invalid("mm_inputs.pixel_values.dtype must be float32, float16 or bfloat16")
    if facts.vision.sample is not None:
        fit_to_model(images, ids, facts.vision, facts.vision.sample)
    if facts.vision.image_token_id is not None:
        # SGLang takes one request's for the whole batch.
        images.token_id = facts.vision.image_token_id
    return images


def _refuse_images_without_grids(ids: list[int], vision: Vision) -> None:
    """The KV cache comes without the positions, so the answer would be wrong with no error."""
    if vision.has_grid_positions and vision.image_token_id in ids:
        raise invalid(
            "this model counts positions from an image's grid, so its decode server needs "
            "mm_inputs too; router 1.13 sends them only to the prefill server"
        )


def _check_limits(spans: list[tuple[int, int]], ids: list[int], vision: Vision) -> None:
    field = "mm_inputs.mm_placeholders"
    if vision.max_images is not None:
        count = count_tiled_images(spans, ids, vision.tiling) if vision.tiling else len(spans)
        check_size(field, count, vision.max_images, "images, under --limit-mm-data-per-request")
    if vision.most_image_tokens is not None:
        longest, unit = max(length for _, length in spans), "tokens, under --chunked-prefill-size"
        check_size(f"an image of {field}", longest, vision.most_image_tokens, unit)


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
