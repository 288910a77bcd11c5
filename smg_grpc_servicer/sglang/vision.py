"""Images: what the model takes, and SGLang's form of a request's tensors."""

import logging
from collections.abc import Callable
from typing import Any

from smg_grpc_servicer.errors import invalid, one_line
from smg_grpc_servicer.ipc.facts import SampleImage, Vision
from smg_grpc_servicer.ipc.work import Images, Tensor
from smg_grpc_servicer.sglang.versions import Sglang

logger = logging.getLogger(__name__)

_NOT_IMAGE_DATA = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_PROBING_SIZES = ((112, 112), (1008, 336))


def describe_vision(
    sgl: Sglang, args: Any, hf_config: Any, load_hf_processor: Callable[[], Any]
) -> Vision:
    vision = Vision(
        # Only in this case do the schedulers map a segment that they are sent.
        shared_memory=sgl.determine_tensor_transport_mode() != "default"
        and not args.skip_tokenizer_init,
        image_token_id=getattr(hf_config, "image_token_id", None),
        start_token_id=getattr(hf_config, "vision_start_token_id", None),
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
    if "image_grid_thw" in small.extras:
        vision.merge_size = getattr(processor.image_processor, "merge_size", None)
    return vision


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
    sgl: Sglang, images: Images, input_ids: list[int], sample: int, position_processor: Any
) -> Any:
    item = sgl.MultimodalDataItem(
        modality=sgl.Modality.IMAGE,
        offsets=[(offset, offset + length - 1) for offset, length in images.spans],
        model_specific_data={name: _tensor(tensor) for name, tensor in images.extras.items()},
    )
    item.set_hash(images.digest)
    if images.segments:
        item.feature = _segment_pointer(sgl, images, images.segments[sample])
    else:
        item.feature = _tensor(images.pixels)
    inputs = sgl.MultimodalProcessorOutput(mm_items=[item], im_token_id=images.token_id)
    if position_processor is not None:
        # A scheduler would do this only after it has replaced the image tokens with hashes. It
        # then finds no image, numbers the positions as text, and answers wrongly without error.
        try:
            positions = position_processor.compute_mrope_positions(input_ids, [item])
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise invalid(f"mm_inputs does not fit the prompt: {one_line(error)}") from error
        inputs.mrope_positions, inputs.mrope_position_delta = positions
    return inputs


def _tensor(tensor: Tensor) -> Any:
    import torch

    flat = torch.frombuffer(bytearray(tensor.data), dtype=getattr(torch, tensor.dtype))
    # Few of torch's operations take unsigned 32-bit integers.
    return (flat.to(torch.int64) if tensor.dtype == "uint32" else flat).reshape(tensor.shape)


def _segment_pointer(sgl: Sglang, images: Images, name: str) -> Any:
    import torch

    # Its constructor would copy a tensor into a new segment; the worker has written this one.
    pointer = sgl.ShmPointerMMData.__new__(sgl.ShmPointerMMData)
    pointer.shm_name = name
    pointer.shape = torch.Size(images.pixels.shape)
    pointer.dtype = getattr(torch, images.pixels.dtype)
    pointer.precomputed_hash = images.digest
    pointer.tensor = pointer._shm_handle = pointer._materialization_error = None
    return pointer
