"""Finds what is wrong with a folder of weights, as far as that needs no scheduler."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from smg_grpc_servicer.errors import cannot, invalid, quoted
from smg_grpc_servicer.ipc.calls import UpdateWeights
from smg_grpc_servicer.sglang.checkpoint_config import ServedConfig

# The formats that SGLang can load into a running model, and the files that each reads.
_SUFFIXES = {
    "auto": (".safetensors", ".bin"),
    **dict.fromkeys(("safetensors", "fastsafetensors", "mistral"), (".safetensors",)),
    "pt": (".pt",),
}
_SHARD = re.compile(r"-\d+-of-(\d+\.\w+)$")
# Each keeps KV caches outside the server, where a flush does not reach and other replicas read.
_STORES = (
    *("hicache_storage_backend", "enable_unified_cache_external_linker"),
    *("enable_lmcache", "enable_flexkv"),
)


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def check_checkpoint(update: UpdateWeights, args: Any, config: ServedConfig) -> None:
    if flag := _store_flag(args):
        raise cannot(
            f"the store of {flag} would give the old weights' KV cache to the new. Start servers "
            "on the new weights, with a store of their own. Nothing has changed"
        )
    load_format = update.load_format or args.load_format
    if load_format not in _SUFFIXES:
        raise invalid(f"load_format must be one of {', '.join(_SUFFIXES)}, not {load_format}")
    try:
        _check_files(Path(update.model_path), _SUFFIXES[load_format])
        config.check(update.model_path)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise invalid(f"model_path {quoted(update.model_path)}: {cause}") from None


def _store_flag(args: Any) -> str:
    names = [name for name in _STORES if getattr(args, name, None)]
    if re.search("lmcache|flexkv", getattr(args, "radix_cache_backend", None) or ""):
        names.append("radix_cache_backend")
    return f"--{names[0].replace('_', '-')}" if names else ""


def _check_files(folder: Path, suffixes: tuple[str, ...]) -> None:
    names = {path.name for path in folder.iterdir() if path.suffix in suffixes}
    if not names:
        raise ValueError(f"it has no {' or '.join(suffixes)} file")
    if all(name.startswith(("adapter_model.", "training_args.")) for name in names):
        raise ValueError("it holds only an adapter: merge that into the model, or load it as one")
    index = folder / "model.safetensors.index.json"
    if ".safetensors" in suffixes and index.exists():
        # SGLang reads these alone. Their names may count wrong, and others may lie beside them.
        names = set(msgspec.json.decode(index.read_bytes(), type=_Index).weight_map.values())
        if missing := sorted(name for name in names if not (folder / name).exists()):
            raise ValueError(f"{quoted(missing[0])} is missing")
    elif not any(folder.glob("*.index.json")):
        shards = Counter(match[1] for name in names if (match := _SHARD.search(name)))
        for of_how_many, count in shards.items():
            if count < (total := int(of_how_many.partition(".")[0])):
                raise ValueError(f"it has only {count} of its {total} shards")
    for name in sorted(name for name in names if name.endswith(".safetensors")):
        try:
            safe_open(folder / name, "numpy")
        except SafetensorError as error:
            raise ValueError(
                f"{quoted(name)} is damaged, or still being written: {error}"
            ) from None
