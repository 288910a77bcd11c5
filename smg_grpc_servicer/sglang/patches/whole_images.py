"""Ends a chunk of a prompt before an image, not inside it.

A token that attends to the rest of its image cannot be computed a step ahead of that rest. Workers
refuse an image that is longer than a chunk.
"""

import dataclasses
from typing import Any

from smg_grpc_servicer.sglang.patches.patching import wrap
from smg_grpc_servicer.sglang.seam import ImageAttention


def image_ranges(inputs: Any) -> list[range]:
    items = inputs.mm_items if inputs is not None else ()
    return [range(first, last + 1) for item in items for first, last in item.offsets]


def _image_cut_at(req: Any, cut: int) -> range | None:
    images = image_ranges(req.multimodal_inputs)
    return next((image for image in images if image.start < cut < image.stop), None)


def keep_images_whole(names: ImageAttention) -> None:
    _in_first_chunks(names)
    _in_later_chunks(names)


def _in_first_chunks(names: ImageAttention) -> None:
    @wrap(names.PrefillAdder, "_select_prefill_admission")
    def wait_for_room(select: Any, adder: Any, req: Any, **options: Any) -> Any:
        chunk = select(adder, req, **options)
        if isinstance(chunk, names.AddReqResult):
            return chunk
        image = _image_cut_at(req, chunk.prefix_len + chunk.extend_len)
        # It is then first in the next batch, and has a whole chunk to itself.
        waits = image is not None and image.start <= chunk.prefix_len
        return names.AddReqResult.OTHER if waits else chunk

    # Only here, since a load from the host's cache can still move the chunk.
    @wrap(names.PrefillAdder, "_commit_prefill_admission")
    def move_the_cut(commit: Any, adder: Any, req: Any, chunk: Any, *args: Any) -> Any:
        if image := _image_cut_at(req, chunk.prefix_len + chunk.extend_len):
            end = image.start if image.start > chunk.prefix_len else image.stop
            chunk = dataclasses.replace(
                chunk,
                extend_len=end - chunk.prefix_len,
                is_chunked=end < len(req.full_untruncated_fill_ids),
                # Reserves memory for the prompt's rest, since others may now join the batch.
                branch_cut=True,
            )
        return commit(adder, req, chunk, *args)


def _in_later_chunks(names: ImageAttention) -> None:
    @wrap(names.PrefillAdder, "_add_chunked_req")
    def with_room_for_an_image(add: Any, adder: Any, req: Any, *args: Any) -> Any:
        if req.multimodal_inputs is None or adder.rem_chunk_tokens is None:
            return add(adder, req, *args)
        # A share of a chunk that is less than the image at its start would never take it.
        image = _image_cut_at(req, req.prefix_len + 1)
        least = image.stop - req.prefix_len if image else 1
        adder.rem_chunk_tokens = max(adder.rem_chunk_tokens, least)
        # With a limit, SGLang reserves memory for the prompt's rest.
        adder.chunked_req_limit = max(adder.chunked_req_limit or adder.rem_chunk_tokens, least)
        adder.smg_continued = req
        try:
            return add(adder, req, *args)
        finally:
            adder.smg_continued = None

    @wrap(names.PrefillAdder, "floor_chunked_tokens")
    def before_an_image(floor: Any, adder: Any, *args: Any) -> Any:
        """With no tokens, the request waits for memory."""
        tokens, req = floor(adder, *args), getattr(adder, "smg_continued", None)
        image = req and _image_cut_at(req, req.prefix_len + tokens)
        return max(0, image.start - req.prefix_len) if req and image else tokens
