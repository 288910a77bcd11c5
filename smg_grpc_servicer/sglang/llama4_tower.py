"""SGLang builds Llama 4's vision tower only if the checkpoint's index is already on the disk and
names the tower's weights. Without the tower, the first image crashes the scheduler."""

import contextlib
import json
from pathlib import Path
from typing import Any

from smg_grpc_servicer.sglang.vision_families import NoImagesError

_INDEX = "model.safetensors.index.json"


def fetch_index(config: Any, revision: str | None) -> None:
    """Call this before the schedulers start: they download a model only after building it."""
    from huggingface_hub import hf_hub_download

    if config.is_multimodal and config.hf_config.model_type == "llama4":
        name = config.hf_config.name_or_path
        if not Path(name).exists():
            # `require_tower` then says what is missing.
            with contextlib.suppress(OSError, ValueError):
                hf_hub_download(name, _INDEX, revision=revision)


def require_tower(hf_config: Any) -> None:
    index = _find_index(hf_config.name_or_path)
    weights = json.loads(index.read_text())["weight_map"] if index else ()
    if not any("vision_model" in weight for weight in weights):
        raise NoImagesError(
            f"SGLang loads Llama 4's vision tower only if a {_INDEX} lists it, in the model's "
            "folder or in the hub's cache of its main branch"
        )


def _find_index(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if (local := Path(name, _INDEX)).is_file():
        return local
    with contextlib.suppress(ValueError):
        if isinstance(cached := try_to_load_from_cache(name, _INDEX), str):
            return Path(cached)
    return None
