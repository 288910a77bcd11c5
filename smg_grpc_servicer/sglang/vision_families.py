"""The vision models that we pass images to, and what each needs.

SGLang's own front end has a processor for each model, which adds what that model expects. Without
it a model can crash, or answer without looking at the image. So a family is listed only if its
answers were compared with those of transformers, and the others are served as text models.
"""

from typing import Any, Literal, NamedTuple


class NoImagesError(Exception):
    """Says why a vision model is served without images."""


class Family(NamedTuple):
    # How an image's tensors are laid out; worker/image_layouts.py checks each.
    layout: Literal["grid", "fixed", "tiles", "positions"]
    # We replace the placeholders ourselves, so that the model's padding does not run.
    needs_padded_prompt: bool = False
    needs_image_sizes: bool = False


KIMI, _LLAVA = "KimiK25ForConditionalGeneration", "LlavaForConditionalGeneration"
# By SGLang's class.
_FAMILIES = {
    _LLAVA: Family("fixed", True, True),
    "Gemma3ForConditionalGeneration": Family("fixed", True),
    "Gemma4ForConditionalGeneration": Family("positions"),
    "Gemma4UnifiedForConditionalGeneration": Family("positions"),
    KIMI: Family("grid"),
    "MiniMaxM3SparseForConditionalGeneration": Family("grid"),
    "Llama4ForConditionalGeneration": Family("tiles"),
}
# Their subclasses, such as Qwen3.5, put another language model behind the same image input.
_GRID_CLASSES = {
    *("Qwen2VLForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration"),
    *("Qwen3VLForConditionalGeneration", "Glm4vForConditionalGeneration"),
}


def family_of(model_class: Any, hf_config: Any) -> Family | None:
    """None for a model that we cannot pass images to."""
    tower = getattr(getattr(hf_config, "vision_config", None), "model_type", "")
    if model_class.__name__ == _LLAVA and tower != "clip_vision_model":
        return None
    if any(base.__name__ in _GRID_CLASSES for base in model_class.__mro__):
        return Family("grid")
    return _FAMILIES.get(model_class.__name__)


def layers_that_attend_both_ways(hf_config: Any) -> Literal["all", "sliding"] | None:
    """Those in which a token of an image also attends to the image's later tokens."""
    if hf_config.model_type == "gemma3":
        return "all"
    if hf_config.model_type in ("gemma4", "gemma4_unified"):
        scope = getattr(hf_config.text_config, "use_bidirectional_attention", None)
        return "sliding" if scope == "vision" else None
    return None
