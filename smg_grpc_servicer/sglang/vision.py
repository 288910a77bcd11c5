"""Images: what the model takes, and SGLang's form of a request's tensors."""

import json
import logging
from collections.abc import Callable
from typing import Any

from smg_grpc_servicer.errors import FatalError, invalid, one_line
from smg_grpc_servicer.ipc.facts import SampleImage, Vision
from smg_grpc_servicer.ipc.work import Images, Tensor
from smg_grpc_servicer.sglang.versions import Sglang, unsupported

logger = logging.getLogger(__name__)

_NOT_IMAGE_DATA = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_PROBING_SIZES = ((112, 112), (504, 336))


def describe_vision(
    sgl: Sglang, args: Any, hf_config: Any, load_hf_processor: Callable[[], Any]
) -> Vision:
    _check_segment_pointer(sgl)
    vision = Vision(
        # Only in this case do the schedulers map a segment that they are sent.
        shared_memory=sgl.determine_tensor_transport_mode() != "default"
        and not args.skip_tokenizer_init,
        image_token_id=getattr(hf_config, "image_token_id", None),
        start_token_id=getattr(hf_config, "vision_start_token_id", None),
        max_images=_image_limit(args.limit_mm_data_per_request),
    )
    try:
        processor = load_hf_processor()
        small, wide = (_prepare(processor, hf_config, size) for size in _PROBING_SIZES)
    except Exception as error:  # noqa: BLE001 - each model brings its own processor's errors
        logger.warning(
            "no sample image for this model, so warm-up sends none and image shapes "
            "go unchecked (%s)",
            one_line(error),
        )
        return vision
    vision.sample = small
    vision.fixed_size = small.pixels.shape == wide.pixels.shape and not small.extras
    if small.pixels.shape != wide.pixels.shape:
        vision.larger_sample = wide
    if "image_grid_thw" in small.extras:
        vision.merge_size = getattr(processor.image_processor, "merge_size", None)
    return vision


def _image_limit(limits: str | dict[str, int] | None) -> int | None:
    parsed = json.loads(limits) if isinstance(limits, str) else limits
    return (parsed or {}).get("image")


def _prepare(processor: Any, hf_config: Any, size: tuple[int, int]) -> SampleImage:
    import torch
    from PIL import Image

    inputs = processor(
        text=[processor.image_token], images=[Image.new("RGB", size, "gray")], return_tensors="pt"
    )
    ids = inputs["input_ids"][0].tolist()
    # Rotary positions of the Qwen family are counted from these markers.
    if hasattr(hf_config, "vision_start_token_id"):
        ids = [hf_config.vision_start_token_id, *ids, hf_config.vision_end_token_id]
    tensors = {}
    for name, tensor in inputs.items():
        if name not in _NOT_IMAGE_DATA and isinstance(tensor, torch.Tensor):
            dtype = "float32" if tensor.is_floating_point() else "int64"
            data = tensor.to(getattr(torch, dtype)).numpy().tobytes()
            tensors[name] = Tensor(dtype, list(tensor.shape), data)
    span = (ids.index(hf_config.image_token_id), ids.count(hf_config.image_token_id))
    return SampleImage(ids, tensors.pop("pixel_values"), tensors, span)


def load_position_processor(sgl: Sglang, server_args: Any, hf_config: Any, processor: Any) -> Any:
    """SGLang's processor for a model whose rotary positions follow an image's rows and columns."""
    sgl.import_processors("sglang.srt.multimodal.processors")
    return sgl.get_mm_processor(hf_config, server_args, processor, "default", skip_mm_pool=True)


def multimodal_inputs(
    sgl: Sglang,
    images: Images,
    input_ids: list[int],
    sample: int,
    position_processor: Any,
    vision: Vision | None = None,
) -> Any:
    items = _items(sgl, images, sample)
    inputs = sgl.MultimodalProcessorOutput(mm_items=items, im_token_id=images.token_id)
    if vision is not None and vision.needs_image_sizes:
        for item in items:
            item.model_specific_data["image_sizes"] = [tuple(images.pixels.shape[-2:])]
    if vision is not None and vision.needs_padded_prompt:
        inputs.padded_input_ids = inputs.build_padded_input_ids(input_ids, items)
    if position_processor is not None:
        # A scheduler would do this only after it has replaced the image tokens with hashes. It
        # then finds no image, numbers the positions as text, and answers wrongly without error.
        try:
            positions = position_processor.compute_mrope_positions(input_ids, items)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise invalid(f"mm_inputs does not fit the prompt: {one_line(error)}") from error
        inputs.mrope_positions, inputs.mrope_position_delta = positions
    return inputs


def _items(sgl: Sglang, images: Images, sample: int) -> list[Any]:
    offsets = [(offset, offset + length - 1) for offset, length in images.spans]
    segments, items = images.segments_of(sample), []
    contents = zip(images.parts, images.pixels_by_part(), images.extras_by_part(), strict=True)
    for index, (part, pixels, extras) in enumerate(contents):
        item = sgl.MultimodalDataItem(
            modality=sgl.Modality.IMAGE,
            offsets=offsets if len(images.parts) == 1 else [offsets[index]],
            model_specific_data={
                name: _tensor(each.data, each.dtype, each.shape) for name, each in extras.items()
            },
        )
        item.set_hash(part.digest)
        dtype, shape = images.pixels.dtype, [part.rows, *images.pixels.shape[1:]]
        if segments:
            item.feature = _segment_pointer(sgl, segments[index], dtype, shape, part.digest)
        else:
            item.feature = _tensor(pixels, dtype, shape)
        items.append(item)
    return items


def _tensor(data: bytes | memoryview, dtype: str, shape: list[int]) -> Any:
    import torch

    flat = torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype))
    # Few of torch's operations take unsigned 32-bit integers.
    return (flat.to(torch.int64) if dtype == "uint32" else flat).reshape(shape)


def _segment_pointer(sgl: Sglang, name: str, dtype: str, shape: list[int], digest: int) -> Any:
    import torch

    # Its constructor would copy a tensor into a new segment; the worker has written this one.
    pointer = sgl.ShmPointerMMData.__new__(sgl.ShmPointerMMData)
    pointer.shm_name = name
    pointer.shape = torch.Size(shape)
    pointer.dtype = getattr(torch, dtype)
    pointer.precomputed_hash = digest
    pointer.tensor = pointer._shm_handle = pointer._materialization_error = None
    return pointer


def _check_segment_pointer(sgl: Sglang) -> None:
    """Raises FatalError if SGLang's pointer needs a field that we do not set."""
    try:
        _segment_pointer(sgl, "", "float32", [1], 0).__getstate__()
    except AttributeError as error:
        raise FatalError(unsupported(error)) from None
