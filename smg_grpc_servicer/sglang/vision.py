"""Images: what the model takes, and SGLang's form of a request's tensors."""

import json
import math
from array import array
from collections.abc import Callable
from typing import Any

from smg_grpc_servicer.errors import FatalError, invalid, one_line
from smg_grpc_servicer.ipc.facts import Pooling, SampleImage, Tiling, Vision
from smg_grpc_servicer.ipc.work import Images, Tensor
from smg_grpc_servicer.sglang import llama4_tower
from smg_grpc_servicer.sglang.patches.image_attention import require_plain_cache
from smg_grpc_servicer.sglang.seam import Sglang
from smg_grpc_servicer.sglang.versions import unsupported
from smg_grpc_servicer.sglang.vision_families import (
    KIMI,
    Family,
    NoImagesError,
    family_of,
    layers_that_attend_both_ways,
)

_NOT_IMAGE_DATA = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_FURTHER_TENSORS = {"grid": {"image_grid_thw"}, "positions": {"image_position_ids"}}
_SAMPLE_SIZE, _LARGER_SIZE = (112, 112), (504, 336)
# In patches: the end of its tower's table of positions.
_KIMIS_LONGEST_SIDE = 512


def describe_vision(
    sgl: Sglang, args: Any, config: Any, load_hf_processor: Callable[[], Any]
) -> Vision:
    """Raises NoImagesError unless we can check the model's images and compute them rightly."""
    hf_config = config.hf_config
    model_class, architecture = sgl.get_model_architecture(config)
    family = family_of(model_class, hf_config)
    refusal = f"this server cannot pass images to {architecture}"
    if family is None or not config.is_image_understandable_model:
        raise NoImagesError(refusal)
    if getattr(args, "language_model_only", False):
        raise NoImagesError("--language-model-only leaves out the vision tower")
    _check_segment_pointer(sgl)
    vision = Vision(
        # Only in this case do the schedulers map a segment that they are sent.
        shared_memory=sgl.determine_tensor_transport_mode() != "default"
        and not args.skip_tokenizer_init,
        image_token_id=_image_token(hf_config),
        start_token_id=getattr(hf_config, "vision_start_token_id", None),
        max_images=_image_limit(args.limit_mm_data_per_request),
        has_grid_positions=bool(config.model_is_mrope),
        needs_padded_prompt=family.needs_padded_prompt,
        needs_image_sizes=family.needs_image_sizes,
    )
    if model_class.__name__ == KIMI:
        return _describe_kimi(vision, hf_config)
    try:
        sample = _describe_layout(vision, family, load_hf_processor(), hf_config)
    except Exception as error:
        cause = f"its processor gives no sample to check them against ({one_line(error)})"
        raise NoImagesError(f"{refusal}: {cause}") from error
    if family.layout == "tiles":
        llama4_tower.require_tower(hf_config)
    if layers_that_attend_both_ways(hf_config):
        require_plain_cache(sgl, args)
        vision.most_image_tokens = _chunk_for(sample, args.chunked_prefill_size)
    return vision


def _describe_layout(vision: Vision, family: Family, processor: Any, hf_config: Any) -> SampleImage:
    images, tower = processor.image_processor, hf_config.vision_config
    size = (tower.image_size,) * 2 if family.layout == "tiles" else _SAMPLE_SIZE
    vision.sample = _prepare(processor, hf_config, size)
    if set(vision.sample.extras) != _FURTHER_TENSORS.get(family.layout, set()):
        raise ValueError(f"it has the further tensors {sorted(vision.sample.extras)}")
    if family.layout == "grid":
        vision.merge_size = int(images.merge_size)
        vision.larger_sample = _prepare(processor, hf_config, _LARGER_SIZE)
    elif family.layout == "positions":
        is_done_before = vision.sample.pixels.shape[-1] != 3 * tower.patch_size**2
        vision.pooling = Pooling(tower.patch_size, tower.pooling_kernel_size, is_done_before)
    else:
        vision.fixed_size = True
    if family.layout == "tiles":
        # One more shows the whole image.
        vision.tiling = Tiling(hf_config.eoi_token_index, images.max_patches + 1)
    return vision.sample


def _describe_kimi(vision: Vision, hf_config: Any) -> Vision:
    """From the configuration: its processor is the checkpoint's own code, with calls of its own."""
    tower, token = hf_config.vision_config, hf_config.media_placeholder_token_id
    merge = tower.merge_kernel_size[0]
    shape = [4 * merge**2, 3, tower.patch_size, tower.patch_size]
    pixels = Tensor("float32", shape, bytes(4 * math.prod(shape)))
    grid = Tensor("int64", [1, 3], array("q", [1, 2 * merge, 2 * merge]).tobytes())
    vision.sample = SampleImage([token] * 4, pixels, {"image_grid_thw": grid}, (0, 4))
    vision.image_token_id, vision.start_token_id = token, None
    vision.merge_size, vision.longest_side = merge, _KIMIS_LONGEST_SIDE
    return vision


def _chunk_for(sample: SampleImage, chunk: int | None) -> int | None:
    if chunk is None or chunk <= 0:
        return None
    if chunk < sample.span[1]:
        raise NoImagesError(
            f"this model computes the {sample.span[1]} tokens of an image in one step, and "
            f"--chunked-prefill-size allows {chunk}"
        )
    return chunk


def _image_token(hf_config: Any) -> int | None:
    return getattr(hf_config, "image_token_id", getattr(hf_config, "image_token_index", None))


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
    span = (ids.index(_image_token(hf_config)), ids.count(_image_token(hf_config)))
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
    vision: Vision | None,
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
            # In one item, since GLM's processor reads only the last item's grids.
            grids = sgl.MultimodalDataItem(
                modality=sgl.Modality.IMAGE, model_specific_data=_tensors(images.extras)
            )
            positions = position_processor.compute_mrope_positions(input_ids, [grids])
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
            model_specific_data=_tensors(extras),
        )
        item.set_hash(part.digest)
        dtype, shape = images.pixels.dtype, [part.rows, *images.pixels.shape[1:]]
        if segments:
            item.feature = _segment_pointer(sgl, segments[index], dtype, shape, part.digest)
        else:
            item.feature = _tensor(pixels, dtype, shape)
        items.append(item)
    return items


def _tensors(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: _tensor(each.data, each.dtype, each.shape) for name, each in tensors.items()}


def _tensor(data: bytes | memoryview, dtype: str, shape: list[int]) -> Any:
    import torch

    flat = torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype))
    # Few of torch's operations take unsigned 32-bit integers.
    return (flat.to(torch.int64) if dtype == "uint32" else flat).reshape(shape)


def _segment_pointer(sgl: Sglang, name: str, dtype: str, shape: list[int], digest: int) -> Any:
    import torch

    # Its constructor would copy a tensor into a new segment; the worker has written this one.
    pointer = object.__new__(sgl.ShmPointerMMData)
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
