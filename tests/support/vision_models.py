"""Tiny random vision models of the families that need special care."""

import re

from tests.support.models import TINY_DECODER, built_once, distilgpt2

_TEXT = {"vocab_size": 50304, "max_position_embeddings": 1024, **TINY_DECODER}
_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 56,
    "patch_size": 14,
}


def _tokenizer(**special_tokens):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(distilgpt2(), extra_special_tokens=special_tokens)


def _save_as_published(model, folder):
    """SGLang expects the names that published checkpoints give to the tower's weights."""
    from safetensors.torch import load_file, save_file

    model.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    renamed = {
        re.sub(
            r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name
        ): each.clone()
        for name, each in weights.items()
    }
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})


@built_once
def tiny_llava(folder):
    import transformers as hf

    tokenizer = _tokenizer(image_token="<image>")
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**_TOWER),
        text_config=hf.LlamaConfig(**_TEXT),
        image_token_index=tokenizer.image_token_id,
    )
    _save_as_published(hf.LlavaForConditionalGeneration(config), folder)
    images = hf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56)
    hf.LlavaProcessor(
        images, tokenizer, 14, "default", num_additional_image_tokens=1
    ).save_pretrained(folder)


@built_once
def tiny_gemma3(folder):
    import torch
    import transformers as hf

    tokenizer = _tokenizer(
        image_token="<image_soft_token>", boi_token="<start_of_image>", eoi_token="<end_of_image>"
    )
    config = hf.Gemma3Config(
        text_config={**_TEXT, "head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 512},
        vision_config={**_TOWER, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    model = hf.Gemma3ForConditionalGeneration(config)
    # It starts as zeros, which would hide the image.
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    # The embeddings are tied to the output, so large ones would only repeat the last token.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.002)
    _save_as_published(model, folder)
    images = hf.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    hf.Gemma3Processor(images, tokenizer, image_seq_length=4).save_pretrained(folder)


@built_once
def tiny_pixtral(folder):
    """It breaks an image's tokens into rows, which one range for each image cannot describe."""
    import transformers as hf

    tokenizer = _tokenizer(
        image_token="[IMG]", image_break_token="[IMG_BREAK]", image_end_token="[IMG_END]"
    )
    config = hf.LlavaConfig(
        vision_config=hf.PixtralVisionConfig(**_TOWER),
        text_config=hf.MistralConfig(**_TEXT, sliding_window=None),
        image_token_index=tokenizer.image_token_id,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )
    hf.LlavaForConditionalGeneration(config).save_pretrained(folder)
    images = hf.PixtralImageProcessor(size={"longest_edge": 56}, patch_size=14)
    hf.PixtralProcessor(images, tokenizer, patch_size=14).save_pretrained(folder)
