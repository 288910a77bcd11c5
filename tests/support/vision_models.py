"""Tiny random vision models, one of each family, with chat templates that the router can use."""

import json
import re

from tests.support.models import TINY_DECODER, built_once, distilgpt2

_TEXT = {"vocab_size": 50304, "max_position_embeddings": 2048, **TINY_DECODER}
# Both kinds of layer come before the last, whose rows for an image nothing reads.
_GEMMA_TEXT = {
    **_TEXT,
    "head_dim": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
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

    return AutoTokenizer.from_pretrained(
        distilgpt2(), pad_token="<|endoftext|>", extra_special_tokens=special_tokens
    )


def _template(image):
    """A chat template that puts the text `image` for each image."""
    return (
        "{% for message in messages %}{% for content in message['content'] %}"
        "{% if content['type'] == 'text' %}{{ content['text'] }}{% else %}"
        + image
        + "{% endif %}{% endfor %}{% endfor %} Answer:"
    )


def _save_processor(processor, image, folder):
    processor.chat_template = _template(image)
    processor.save_pretrained(folder)
    # As in published checkpoints.
    processor.image_processor.save_pretrained(folder)


def _edit_config(folder, part, **fields):
    config = json.loads((folder / "config.json").read_text())
    config[part] |= fields
    (folder / "config.json").write_text(json.dumps(config))


_TOWER_NAMES = {r"^vision_tower\.(vision_model\.)?": "vision_tower.vision_model."}


def _save_as_published(model, folder, names=_TOWER_NAMES):
    """SGLang expects the names that published checkpoints give to the weights."""
    from safetensors.torch import load_file, save_file

    model.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    for saved, published in names.items():
        weights = {re.sub(saved, published, name): each.clone() for name, each in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@built_once
def tiny_llava15(folder):
    import transformers as hf

    tokenizer = _tokenizer(image_token="<image>")
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**_TOWER),
        text_config=hf.LlamaConfig(**_TEXT),
        image_token_index=tokenizer.image_token_id,
    )
    _save_as_published(hf.LlavaForConditionalGeneration(config), folder)
    images = hf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56)
    processor = hf.LlavaProcessor(images, tokenizer, 14, "default", num_additional_image_tokens=1)
    _save_processor(processor, "<image>:", folder)


@built_once
def tiny_gemma3_mm(folder):
    import torch
    import transformers as hf

    tokenizer = _tokenizer(
        image_token="<image_soft_token>", boi_token="<start_of_image>", eoi_token="<end_of_image>"
    )
    config = hf.Gemma3Config(
        text_config={**_GEMMA_TEXT, "query_pre_attn_scalar": 64, "sliding_window": 24},
        vision_config={**_TOWER, "vision_use_head": False},
        mm_tokens_per_image=16,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    model = hf.Gemma3ForConditionalGeneration(config)
    # It starts as zeros, which would hide the image.
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.05)
    # The embeddings are tied to the output, so large ones would only repeat the last token.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.02)
    _save_as_published(model, folder)
    images = hf.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    processor = hf.Gemma3Processor(images, tokenizer, image_seq_length=16)
    _save_processor(processor, "<start_of_image>", folder)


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


def _gemma4_tokenizer():
    return _tokenizer(
        image_token="<|image|>",
        boi_token="<|image>",
        eoi_token="<image|>",
        audio_token="<|audio|>",
        boa_token="<|audio>",
        eoa_token="<audio|>",
        video_token="<|video|>",
    )


def _gemma4_tokens(tokenizer):
    names = ("image", "boi", "eoi", "audio", "boa", "video")
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in names}
    return ids | {"eoa_token_index": tokenizer.eoa_token_id}


_GEMMA4_TEXT = {
    **_GEMMA_TEXT,
    "global_head_dim": 64,
    "sliding_window": 96,
    "initializer_range": 0.05,
}


def _gemma4(folder, **text):
    import torch
    import transformers as hf

    tokenizer = _gemma4_tokenizer()
    tower = {name: size for name, size in _TOWER.items() if name.endswith(("_layers", "_heads"))}
    tower |= {"hidden_size": 64, "intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32}
    config = hf.Gemma4Config(
        text_config={**_GEMMA4_TEXT, "vocab_size_per_layer_input": 50304, **text},
        vision_config=tower,
        **_gemma4_tokens(tokenizer),
    )
    model = hf.Gemma4ForConditionalGeneration(config)
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.01)
    torch.nn.init.normal_(model.model.vision_tower.patch_embedder.position_embedding_table, std=0.2)
    model.save_pretrained(folder)
    images = hf.Gemma4ImageProcessor(max_soft_tokens=70)
    processor = hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(), images, tokenizer, hf.Gemma4VideoProcessor()
    )
    _save_processor(processor, "<|image|>", folder)


@built_once
def tiny_gemma4(folder):
    """Like 31B, whose sliding layers attend both ways within an image."""
    _gemma4(folder, use_bidirectional_attention="vision", hidden_size_per_layer_input=0)


@built_once
def tiny_gemma4_e2b(folder):
    """Causal, with an embedding for each layer, and layers that share their keys."""
    _gemma4(folder, hidden_size_per_layer_input=16, num_kv_shared_layers=2)


@built_once
def tiny_gemma4_unified(folder):
    """It has no tower, and takes patches that are already pooled."""
    import torch
    import transformers as hf

    tokenizer = _gemma4_tokenizer()
    # In this class alone, transformers' `forward` also lets full layers attend both ways, against
    # its own `create_masks_for_generate` and SGLang. In the last layer that changes nothing.
    layers = ["sliding_attention"] * 3 + ["full_attention"]
    config = hf.Gemma4UnifiedConfig(
        text_config={**_GEMMA4_TEXT, "hidden_size_per_layer_input": 0, "layer_types": layers},
        vision_config={"mm_embed_dim": 64, "output_proj_dims": 64},
        **_gemma4_tokens(tokenizer),
    )
    model = hf.Gemma4UnifiedForConditionalGeneration(config)
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.01)
    for name, weight in model.named_parameters():
        if name.endswith("pos_embedding"):
            torch.nn.init.normal_(weight, std=0.5)
    model.save_pretrained(folder)
    # SGLang reads this from the file, and transformers derives it.
    _edit_config(folder, "vision_config", model_patch_size=config.vision_config.model_patch_size)
    processor = hf.Gemma4UnifiedProcessor(
        hf.Gemma4UnifiedAudioFeatureExtractor(),
        hf.Gemma4UnifiedImageProcessor(max_soft_tokens=70),
        tokenizer,
        hf.Gemma4UnifiedVideoProcessor(),
    )
    _save_processor(processor, "<|image|>", folder)


@built_once
def tiny_llama4(folder):
    import transformers as hf

    names = ("image_start", "image_end", "patch", "image", "tile_x_separator", "tile_y_separator")
    tokenizer, (start, end, patch, *_) = _tokenizer_with(names)
    tower = {"intermediate_size": 256, "initializer_range": 0.2, "vision_output_dim": 128}
    tower |= {"projector_input_dim": 128, "projector_output_dim": 128}
    config = hf.Llama4Config(
        text_config={**_TEXT, "head_dim": 64, "intermediate_size_mlp": 256, "moe_layers": []}
        | {"interleave_moe_layer_step": 4, "num_local_experts": 2}
        # SGLang computes this norm in bfloat16, whatever the model's type.
        | {"use_qk_norm": False},
        vision_config=_TOWER | tower,
        boi_token_index=start,
        eoi_token_index=end,
        image_token_index=patch,
    )
    # In several files: SGLang builds the tower only if their index names its weights.
    hf.Llama4ForConditionalGeneration(config).save_pretrained(folder, max_shard_size="30MB")
    images = hf.Llama4ImageProcessor(size={"height": 56, "width": 56})
    _save_processor(hf.Llama4Processor(images, tokenizer), "<|image|>", folder)


def _tokenizer_with(names):
    tokenizer, tokens = _tokenizer(), [f"<|{name}|>" for name in names]
    tokenizer.add_special_tokens({"additional_special_tokens": tokens})
    return tokenizer, tokenizer.convert_tokens_to_ids(tokens)


def _qwen(folder, family, text, tower, processor_family="Qwen3VL"):
    import transformers as hf

    names = ("image_pad", "video_pad", "vision_start", "vision_end", "vision_pad")
    tokenizer, (image, video, start, end, pad) = _tokenizer_with(names)
    config = getattr(hf, f"{family}Config")(
        text_config={**_TEXT, **text},
        vision_config={"depth": 2, "num_heads": 2, "hidden_size": 128, "intermediate_size": 128}
        | {"out_hidden_size": 128, "initializer_range": 0.1, **tower},
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
        vision_token_id=pad,
    )
    getattr(hf, f"{family}ForConditionalGeneration")(config).save_pretrained(folder)
    images = hf.Qwen2VLImageProcessor(
        patch_size=config.vision_config.patch_size, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    videos = hf.Qwen3VLVideoProcessor if processor_family == "Qwen3VL" else hf.Qwen2VLVideoProcessor
    processor = getattr(hf, f"{processor_family}Processor")(images, tokenizer, videos())
    _save_processor(processor, "<|vision_start|><|image_pad|><|vision_end|>", folder)


_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [12, 10, 10]}
_QWEN3_TEXT = {"head_dim": 64, "rope_parameters": _ROPE | {"mrope_interleaved": True}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@built_once
def tiny_qwen25_vl(folder):
    tower = {"fullatt_block_indexes": [1]}
    _qwen(folder, "Qwen2_5_VL", {"rope_parameters": _ROPE}, tower, "Qwen2_5_VL")


@built_once
def tiny_qwen3_vl(folder):
    _qwen(folder, "Qwen3VL", _QWEN3_TEXT, {"deepstack_visual_indexes": [0]})


@built_once
def tiny_qwen3_vl_moe(folder):
    from safetensors.torch import load_file, save_file

    # SGLang takes for granted that three of the tower's layers feed the language model.
    tower = {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}
    _qwen(folder, "Qwen3VLMoe", _QWEN3_TEXT | _EXPERTS | {"num_hidden_layers": 4}, tower)
    # Published checkpoints have the experts' matrices the other way round.
    weights = {
        name: each.mT.contiguous() if ".experts." in name else each.clone()
        for name, each in load_file(folder / "model.safetensors").items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@built_once
def tiny_qwen35(folder):
    """Without linear layers, which need a GPU."""
    rope = _QWEN3_TEXT["rope_parameters"] | {"mrope_section": [3, 3, 2]}
    text = {"head_dim": 64, "rope_parameters": rope, "full_attention_interval": 1}
    _qwen(folder, "Qwen3_5", text | {"layer_types": ["full_attention"] * 2}, {})
    _edit_config(folder, "vision_config", deepstack_visual_indexes=[])


@built_once
def tiny_glm4v(folder):
    import transformers as hf

    names = ("image", "video", "begin_of_image", "end_of_image", "begin_of_video", "end_of_video")
    tokenizer, ids = _tokenizer_with(names)
    fields = ("image", "video", "image_start", "image_end", "video_start", "video_end")
    rope = _ROPE | {"mrope_section": [4, 6, 6], "partial_rotary_factor": 0.5}
    config = hf.Glm4vConfig(
        text_config={**_TEXT, "rope_parameters": rope},
        vision_config={"depth": 2, "num_heads": 2, "hidden_size": 128, "intermediate_size": 128}
        | {"out_hidden_size": 128, "initializer_range": 0.1},
        **{f"{field}_token_id": token for field, token in zip(fields, ids, strict=True)},
    )
    hf.Glm4vForConditionalGeneration(config).save_pretrained(folder)
    processor = hf.Glm4vProcessor(hf.Glm4vImageProcessor(), tokenizer, hf.Glm4vVideoProcessor())
    _save_processor(processor, "<|begin_of_image|><|image|><|end_of_image|>", folder)


@built_once
def tiny_kimi_k25(folder):
    import transformers as hf

    names = ("media_pad", "media_begin", "media_content", "media_end", "kimi_k25_video_placeholder")
    tokenizer, (pad, begin, _, end, video) = _tokenizer_with(names)
    text = {"first_k_dense_replace": 2, "q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 32}
    text |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "moe_layer_freq": 1}
    rope = {"rope_type": "yarn", "rope_theta": 50000.0, "factor": 2.0, "mscale": 1.0}
    text["rope_parameters"] = rope | {
        "original_max_position_embeddings": 1024,
        "mscale_all_dim": 1.0,
    }
    config = hf.Kimi_K25Config(
        text_config=_TEXT | text | {"architectures": ["DeepseekV3ForCausalLM"]},
        vision_config=_TOWER
        | {"initializer_range": 0.1, "text_hidden_size": 128, "vt_hidden_size": 64},
        projection_hidden_size=64,
        image_token_id=pad,
        media_placeholder_token_id=pad,
        video_token_id=video,
        vision_start_token_id=begin,
        vision_end_token_id=end,
        tie_word_embeddings=False,
    )
    model = hf.Kimi_K25ForConditionalGeneration(config)
    names = {r"^language_model\.model\.blocks": "language_model.model.layers", r"^model\.": ""}
    names[r"encoder\.patch_embed"] = "patch_embed"
    _save_as_published(model, folder, names)
    # The name that published checkpoints have.
    config.architectures = ["KimiK25ForConditionalGeneration"]
    config.save_pretrained(folder)
    processor = hf.Kimi_K25Processor(
        hf.Kimi_K25ImageProcessor(), tokenizer, hf.Kimi_K25VideoProcessor()
    )
    _save_processor(
        processor, "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>", folder
    )


@built_once
def tiny_minimax_m3(folder):
    """With dense layers only, since the sparse ones need a GPU."""
    import transformers as hf

    tokens = ["]<]image[>[", "]<]video[>[", "]<]start of image[>[", "]<]end of image[>["]
    tokenizer = _tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": tokens})
    image, video, *_ = tokenizer.convert_tokens_to_ids(tokens)
    text = {"head_dim": 64, "rotary_dim": 32, "dense_intermediate_size": 256}
    text |= {"mlp_layer_types": ["dense"] * 2, "layer_types": ["full_attention"] * 2}
    config = hf.MiniMaxM3VLConfig(
        text_config=_TEXT | text | {"partial_rotary_factor": 0.5},
        vision_config=_TOWER | {"initializer_range": 0.1},
        image_token_index=image,
        video_token_index=video,
        projector_hidden_size=128,
    )
    model = hf.MiniMaxM3SparseForConditionalGeneration(config)
    _save_as_published(model, folder, {r"block_sparse_moe\.fc": "mlp.fc"})
    # What SGLang reads from the file, and transformers takes for granted.
    tower = {"position_embedding_type": "rope", "rope_mode": "3d", "vision_segment_max_frames": 4}
    merging = {"spatial_merge_size": 2, "temporal_patch_size": 2}
    _edit_config(folder, "vision_config", img_token_compression_config=merging, **tower)
    norms = {"use_gemma_norm": True, "use_qk_norm": True, "qk_norm_type": "per_head"}
    _edit_config(folder, "text_config", moe_layer_freq=[0, 0], hidden_act="swigluoai", **norms)
    processor = hf.MiniMaxM3VLProcessor(
        hf.MiniMaxM3VLImageProcessor(), tokenizer, hf.MiniMaxM3VLVideoProcessor()
    )
    _save_processor(processor, tokens[0], folder)
    # SGLang and the router read this file, in the published form.
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": [672, 672]}))
