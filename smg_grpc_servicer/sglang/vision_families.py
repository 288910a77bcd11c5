"""Which vision models can take the tensors of a request, and what each needs beside them.

A model replaces an image's placeholder tokens with its hash, in `pad_input_ids`. Most do so by
the ranges that we send. The others expect what SGLang's own processor adds, and crash without it
or answer without looking at the image.
"""

from typing import Any, NamedTuple

# What `pad_input_ids` calls to pad by the ranges, in 1.0 and in 0.5.x.
_PADS_BY_RANGES = {"pad_mm_tokens", "pad_input_tokens"}


class Family(NamedTuple):
    # We replace the placeholders ourselves, so that the model's padding does not run.
    needs_padded_prompt: bool = False
    needs_image_sizes: bool = False


# By SGLang's class and the type of its vision tower.
_ADAPTED = {
    ("LlavaForConditionalGeneration", "clip_vision_model"): Family(True, needs_image_sizes=True),
    ("Gemma3ForConditionalGeneration", "siglip_vision_model"): Family(True),
}


def family_of(model_class: Any, hf_config: Any) -> Family | None:
    """None for a model that we cannot pass images to."""
    tower = getattr(getattr(hf_config, "vision_config", None), "model_type", "")
    if adapted := _ADAPTED.get((model_class.__name__, tower)):
        return adapted
    pad = getattr(model_class, "pad_input_ids", None)
    names = set(pad.__code__.co_names) if pad else set()
    return Family() if names & _PADS_BY_RANGES and "im_start_id" not in names else None
