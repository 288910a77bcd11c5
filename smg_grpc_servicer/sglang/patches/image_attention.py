"""Lets the tokens of an image attend to each other both ways, as Gemma was trained.

SGLang does so under few backends. Its mask for Triton's is no remedy: that kernel reads no key past
a query's own block, and Gemma 3's mask crashes on a batch that also holds a text request. So the
backend attends causally, as for text, and we then compute the images' rows again from the KV cache.
A step without images runs none of this.
"""

import functools
from typing import Any, Literal, NamedTuple

from smg_grpc_servicer.sglang.patches.patching import replace, wrap
from smg_grpc_servicer.sglang.patches.whole_images import image_ranges
from smg_grpc_servicer.sglang.seam import ImageAttention, Sglang
from smg_grpc_servicer.sglang.versions import import_image_attention
from smg_grpc_servicer.sglang.vision_families import NoImagesError

# These keep the keys and values of a token in one row of the cache, with at most one scale.
_PLAIN_DEVICES = ("cuda", "cpu")
_PLAIN_CACHE_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
# These lay the cache out otherwise, or run a prompt's step in pieces.
_UNFIT_SWITCHES = (
    *(
        "enable_page_major_kv_layout",
        "enable_unified_memory",
        "enable_prefill_cp",
    ),
    *("enable_two_batch_overlap", "is_embedding"),
)


class _Image(NamedTuple):
    """The part of an image that a step computes, which reaches to the image's end."""

    # The request's place in the batch, and that of `start` among the batch's tokens.
    request: int
    row: int
    start: int
    end: int


def require_plain_cache(sgl: Sglang, args: Any) -> None:
    """Raises NoImagesError under a setting that this patch cannot work with."""
    if obstacle := _obstacle(sgl, args):
        raise NoImagesError(
            f"this model attends both ways within an image, which is not possible with {obstacle}"
        )


def _obstacle(sgl: Sglang, args: Any) -> str | None:
    if import_image_attention() is None:
        return "SGLang before 1.0"
    if args.device not in _PLAIN_DEVICES:
        return f"--device {args.device}"
    if args.kv_cache_dtype not in _PLAIN_CACHE_DTYPES:
        return f"--kv-cache-dtype {args.kv_cache_dtype}"
    for name in (*_UNFIT_SWITCHES, "attn_cp_size", "dcp_size"):
        if getattr(args, name) > (1 if name.endswith("_size") else 0):
            return f"--{name.replace('_', '-')}"
    if sgl.envs.SGLANG_USE_HND_KVCACHE.get():
        return "SGLANG_USE_HND_KVCACHE"
    if sgl.envs.SGLANG_AITER_KV_CACHE_LAYOUT.get().lower() != "nhd":
        return "SGLANG_AITER_KV_CACHE_LAYOUT"
    return None


def attend_within_images(names: ImageAttention, layers: Literal["all", "sliding"]) -> None:
    @wrap(names.PrefillCudaGraphRunner, "can_replay_locally")
    def not_with_images(can_replay: Any, runner: Any, **batch: Any) -> Any:
        """A graph's replay runs no hook."""
        return not batch.get("contains_mm_inputs") and can_replay(runner, **batch)

    @wrap(names.ModelRunner, "_forward_raw")
    def with_hooks(forward: Any, runner: Any, batch: Any, *args: Any, **options: Any) -> Any:
        if runner.is_draft_worker or not _is_prefill_with_images(batch):
            return forward(runner, batch, *args, **options)
        replace(runner.model, "prepare_attn_masks", lambda *_, **__: None)
        # Now, since the model drops a batch's images once it has embedded them.
        images = _images_of(batch)
        hooks = [
            layer.register_forward_hook(functools.partial(_attend, runner, batch, images))
            for layer in (runner.model.modules() if images else ())
            if isinstance(layer, names.RadixAttention)
            and (layers == "all" or layer.sliding_window_size > 0)
        ]
        try:
            return forward(runner, batch, *args, **options)
        finally:
            for hook in hooks:
                hook.remove()


def _is_prefill_with_images(batch: Any) -> bool:
    mode = batch.forward_mode
    return bool(mode.is_extend() and not mode.is_target_verify() and batch.contains_mm_inputs())


def _images_of(batch: Any) -> list[_Image]:
    """An image's first tokens may be cached. They were computed with the whole of it."""
    images, row = [], 0
    steps = zip(
        batch.mm_inputs, batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=False
    )
    for request, (inputs, cached, length) in enumerate(steps):
        for image in image_ranges(inputs):
            if cached < image.stop <= cached + length:
                start = max(image.start, cached)
                images.append(_Image(request, row + start - cached, start, image.stop))
        row += length
    return images


def _attend(
    runner: Any, batch: Any, images: list[_Image], layer: Any, inputs: Any, output: Any
) -> None:
    """Overwrites the images' rows of a layer's output. Nothing here waits for the device."""
    import torch

    queries = inputs[0].reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
    results = output.view(-1, layer.tp_q_head_num, layer.v_head_dim)
    window = layer.sliding_window_size
    for request, row, start, end in images:
        first, mask = 0, None
        if window > 0:
            # A window bounds only how far back a token looks.
            first = max(0, start - window)
            positions = torch.arange(first, end, device=queries.device)
            mask = positions >= positions[start - first :, None] - window
        table = runner.req_to_token_pool.req_to_token
        slots = table[batch.req_pool_indices[request : request + 1], first:end][0].long()
        rows = slice(row, row + end - start)
        heads_first = (
            each.transpose(0, 1)[None]
            for each in (queries[rows], *_read_cache(runner, layer, slots, queries.dtype))
        )
        results[rows] = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, attn_mask=mask, scale=layer.scaling, enable_gqa=True
        )[0].transpose(0, 1)


def _read_cache(runner: Any, layer: Any, slots: Any, dtype: Any) -> list[Any]:
    """The keys and the values."""
    import torch

    cache = runner.token_to_kv_pool.layer_router.read(layer.layer_id)
    slots = runner.runner_ids.ids_in(cache.route.sub_pool, slots)
    found = []
    for stored, scale in ((cache.key(), layer.k_scale), (cache.value(), layer.v_scale)):
        # By bytes, since not every device can index 8-bit floats.
        rows = stored.view(torch.uint8)[slots].view(stored.dtype).to(dtype)
        is_scaled = scale is not None and stored.element_size() == 1
        found.append((rows * scale).to(dtype) if is_scaled else rows)
    return found
