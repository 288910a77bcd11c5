"""A fixture that is for speed alone. `make test` runs its scheduler without it."""

import importlib.util
from pathlib import Path

import pytest

MODULES = (
    *("bert", "clip", "gemma3_causal", "gemma3_mm", "gpt2", "llama", "llava", "mistral"),
    *("pixtral", "qwen2", "qwen2_vl", "qwen3", "qwen3_embedding", "siglip"),
    *("gemma4_mm", "gemma4_unified", "glm4v", "mllama4", "qwen2_5_vl", "qwen3_5", "qwen3_vl"),
    *("kimi_k25", "llama_eagle", "minimax_m3_vl", "qwen3_vl_moe"),
)


def models_other_than(*modules):
    """For SGLANG_DISABLED_MODEL_ARCHS. Importing them takes a fifth of each start."""
    models = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
    return ",".join(path.stem for path in models.glob("*.py") if path.stem not in modules)


@pytest.fixture(autouse=True, scope="session")
def spare_the_cores():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGLANG_DISABLED_MODEL_ARCHS", models_other_than(*MODULES))
        # Several servers share the cores, and a model's threads would spin between its steps.
        patch.setenv("OMP_WAIT_POLICY", "PASSIVE")
        # It would import beside every test. Those that restart from one ask for it.
        patch.setenv("SMG_SERVICER_STANDBY", "off")
        yield
