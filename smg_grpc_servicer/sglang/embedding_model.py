"""Finds the modules that an embedding model declares, in its folder or on the hub."""

import functools
import logging
import os
from pathlib import Path
from typing import Any

from smg_grpc_servicer.errors import FatalError, invalid, quoted
from smg_grpc_servicer.sglang.embedding_modules import (
    Modules,
    Normalize,
    config_files,
    read_modules,
)
from smg_grpc_servicer.sglang.pooling import WEIGHT_FILES, Head

logger = logging.getLogger(__name__)


def declared_modules(config: Any, *, downloads: bool = True) -> Modules | None:
    """Of SGLang's ModelConfig. Raises FatalError for modules that cannot be followed."""
    if config.is_generation:
        return None
    try:
        return _find(config.model_path, config.revision, is_classifier(config), downloads)
    except ValueError as error:
        raise FatalError(f"cannot embed as {config.model_path} declares: {error}") from None


def is_classifier(config: Any) -> bool:
    names = config.hf_config.architectures or ()
    return any("Classification" in name or "Reward" in name for name in names)


def longest_input(modules: Modules, config: Any, args: Any) -> int:
    """In tokens. `--context-length` outranks what the model declares."""
    limits = [config.context_len, args.context_length or modules.max_tokens]
    hf_config = config.hf_config
    if "roberta" in hf_config.model_type:
        # Its positions begin after the padding token's id.
        limits.append(hf_config.max_position_embeddings - hf_config.pad_token_id - 1)
    return int(min(filter(None, limits)))


def check_new_modules(folder: str, config: Any) -> None:
    """Refuses a weight update whose modules differ from those at the start in more than weights."""
    if config.is_generation:
        return
    running = declared_modules(config)
    try:
        if new := read_alike(Path(folder), running, config):
            Head(new)
    except ValueError as error:
        raise invalid(f"model_path {quoted(folder)}: {error}") from None


def read_alike(folder: Path, running: Modules | None, config: Any) -> Modules | None:
    """Raises ValueError unless the folder's modules differ from `running` only in their weights."""
    new = read_modules(folder, is_classifier=is_classifier(config))
    found, needed = (each.recipe if each else "no modules" for each in (new, running))
    if found != needed:
        raise ValueError(f"it declares {found}; the running model declares {needed}")
    if new and running and new.max_tokens != running.max_tokens:
        raise ValueError(
            f"its max_seq_length is {new.max_tokens}, "
            f"and the running model's is {running.max_tokens}"
        )
    return new


# Read once: the files may be overwritten later, and the model that runs is still this one.
@functools.cache
def _find(
    model_path: str, revision: str | None, is_classifier: bool, downloads: bool
) -> Modules | None:
    def fetch(*patterns: str) -> Path:
        if os.path.exists(model_path):
            return Path(model_path if os.path.isdir(model_path) else os.path.dirname(model_path))
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        # A scheduler keeps its bars, for the weights.
        if downloads:
            disable_progress_bars()
        options = {"revision": revision, "local_files_only": not downloads}
        return Path(snapshot_download(model_path, allow_patterns=list(patterns), **options))

    folder = fetch("modules.json")
    if (folder / "modules.json").exists():
        fetch(*config_files(folder))
    modules = read_modules(folder, is_classifier=is_classifier)
    if downloads and not is_classifier:
        how = modules.recipe if modules else "SGLang's own pooling, as there is no modules.json"
        logger.info("embedding by %s", how)
    if modules is None:
        return None
    for step, path in zip(modules.recipe.steps, modules.step_paths, strict=True):
        for name in () if isinstance(step, Normalize) else WEIGHT_FILES:
            if (fetch(f"{path}/{name}") / path / name).exists():
                break
    # So that unfit weights stop the start before the model loads.
    Head(modules)
    return modules
