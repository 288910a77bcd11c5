"""Which differences between two config.json files stop an update."""

import copy
import json

import pytest
import transformers

from smg_grpc_servicer.sglang.checkpoint_config import ServedConfig

YARN = {"factor": 40, "original_max_position_embeddings": 4096}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "rope_theta": 10000,
    "scoring_func": "sigmoid",
    "max_position_embeddings": 163840,
    "rope_scaling": {"type": "yarn", **YARN},
}
LLAMA = {"model_type": "llama", "rope_theta": 5e5}
TEXT = {
    "image_token_id": 151655,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
}
VISION = {"model_type": "qwen2_5_vl", "vision_config": {"in_chans": 3}, **TEXT}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "ignored_layers": ["a", "b"]}
QUANTIZED = LLAMA | {"quantization_config": FP8}


def check(folder, served, new, overrides=None):
    path = folder / "config.json"
    path.write_text(json.dumps(served))
    config_class = transformers.CONFIG_MAPPING[served["model_type"]]
    running = ServedConfig(str(folder), config_class, overrides or {})
    path.write_text(json.dumps(new))
    try:
        running.check(str(folder))
    except ValueError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("config", [DEEPSEEK, LLAMA, VISION], ids=lambda each: each["model_type"])
def test_what_transformers_saves_again_is_the_same_model(tmp_path, config):
    saved = json.loads(transformers.AutoConfig.for_model(**copy.deepcopy(config)).to_json_string())
    assert saved != config
    assert check(tmp_path, config, saved) == check(tmp_path, saved, config) == ""


@pytest.mark.parametrize(
    ("served", "change"),
    [
        (DEEPSEEK, {"rope_scaling": {"rope_type": "yarn", **YARN}, "num_nextn_predict_layers": 0}),
        (LLAMA, {"is_decoder": False, "top_k": 50, "trained_for_steps": 5, "eos_token_id": 7}),
        (LLAMA, {"max_position_embeddings": 512}),
        (VISION, {"text_config": TEXT}),
        (QUANTIZED, {"quantization_config": FP8 | {"ignored_layers": ["b", "a"], "version": "2"}}),
    ],
)
def test_harmless_differences(tmp_path, served, change):
    assert check(tmp_path, served, served | change) == ""


@pytest.mark.parametrize(
    ("served", "change", "name"),
    [
        (DEEPSEEK, {"scoring_func": "softmax"}, "scoring_func"),
        (DEEPSEEK, {"num_experts_per_tok": 2}, "num_experts_per_tok"),
        (DEEPSEEK, {"rope_scaling": {"type": "linear", **YARN}}, "rope_type"),
        (DEEPSEEK, {"max_position_embeddings": 4096}, "max_position_embeddings"),
        (LLAMA, {"hidden_act": "gelu"}, "hidden_act"),
        (LLAMA, {"quantization_config": FP8}, "quantization_config"),
        (QUANTIZED, {"quantization_config": FP8 | {"weight_block_size": [64, 64]}}, "block_size"),
        (VISION, {"text_config": TEXT | {"rope_theta": 5.0}}, "text_config.rope_parameters"),
        (
            VISION,
            {"vision_config": {"in_chans": 3, "window_size": 56}},
            "vision_config.window_size",
        ),
    ],
)
def test_differences_that_change_the_answers(tmp_path, served, change, name):
    assert name in check(tmp_path, served, served | change)


def test_a_field_that_the_operator_overrides_may_differ(tmp_path):
    assert check(tmp_path, LLAMA, LLAMA | {"rope_theta": 7.0}, {"rope_theta": 7.0}) == ""
