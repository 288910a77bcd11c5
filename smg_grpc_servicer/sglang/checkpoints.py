"""Finds what is wrong with a folder of weights before a scheduler overwrites its own with them."""

import contextlib
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from smg_grpc_servicer.errors import invalid, quoted
from smg_grpc_servicer.ipc.calls import UpdateWeights

# The formats that SGLang can load into a running model, and the files that each reads.
_SUFFIXES = {
    "auto": (".safetensors", ".bin"),
    **dict.fromkeys(("safetensors", "fastsafetensors", "mistral"), (".safetensors",)),
    "pt": (".pt",),
}
_SHARD = re.compile(r"-\d+-of-(\d+\.\w+)$")
_SHAPES_THE_WEIGHTS = re.compile(
    r"model_type|(hidden|intermediate|vocab)_size|head_dim|n_(embd|layer|head)"
    r"|num_(hidden_layers|attention_heads|key_value_heads)|(num|n)_\w*experts"
)


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def shape_of(folder: str | None) -> dict[str, Any]:
    """Empty without a config.json. Raises ValueError if that is not JSON."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if folder and isinstance(
            config := json.loads(Path(folder, "config.json").read_bytes()), dict
        ):
            text = config.get("text_config")
            fields = (text if isinstance(text, dict) else {}) | config
            return {key: fields[key] for key in fields if _SHAPES_THE_WEIGHTS.fullmatch(key)}
    return {}


def check_checkpoint(update: UpdateWeights, usual_format: str, shape: dict[str, Any]) -> None:
    load_format = update.load_format or usual_format
    if load_format not in _SUFFIXES:
        raise invalid(f"load_format must be one of {', '.join(_SUFFIXES)}, not {load_format}")
    try:
        _check_files(Path(update.model_path), _SUFFIXES[load_format])
        # SGLang skips the tensors that it does not know, so another model's would pass for loaded.
        found = shape_of(update.model_path)
        if shape and not found:
            raise ValueError("it has no config.json to show that it holds the same model")
        for key, value in found.items():
            if None not in (value, shape.get(key)) and value != shape[key]:
                raise ValueError(f"its {key} is {value}, and the running model's is {shape[key]}")
    except (OSError, ValueError, msgspec.DecodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise invalid(f"model_path {quoted(update.model_path)}: {cause}") from None


def _check_files(folder: Path, suffixes: tuple[str, ...]) -> None:
    names = {path.name for path in folder.iterdir() if path.suffix in suffixes}
    if not names:
        raise ValueError(f"it has no {' or '.join(suffixes)} file")
    shards = Counter(match[1] for name in names if (match := _SHARD.search(name)))
    for of_how_many, count in shards.items():
        if count < (total := int(of_how_many.partition(".")[0])):
            raise ValueError(f"it has only {count} of its {total} shards")
    index = folder / "model.safetensors.index.json"
    if ".safetensors" in suffixes and index.exists():
        listed = set(msgspec.json.decode(index.read_bytes(), type=_Index).weight_map.values())
        if missing := sorted(name for name in listed if not (folder / name).exists()):
            raise ValueError(f"{quoted(missing[0])} is missing")
    for name in sorted(name for name in names if name.endswith(".safetensors")):
        try:
            safe_open(folder / name, "numpy")
        except SafetensorError as error:
            raise ValueError(
                f"{quoted(name)} is damaged, or still being written: {error}"
            ) from None
