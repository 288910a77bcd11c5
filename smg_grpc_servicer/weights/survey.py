"""Marks the files that decide what a model computes. It reads none of them."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from smg_grpc_servicer.errors import encodable
from smg_grpc_servicer.ipc.files import FileMark, Files

TOKENIZER_PATTERNS = (
    *("tokenizer*.json", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "added_tokens.json"),
    "special_tokens_map.json",
)
_SETTINGS = (
    *("config.json", "generation_config.json", "*quant*config.json", "adapter_config.json"),
    # Remote code, and the modules of an embedding model.
    *("*.py", "modules.json", "[0-9]*_*/*"),
)
_SAFETENSORS = ("*.safetensors", "*.safetensors.index.json")
_OTHER_WEIGHTS = ("*.bin", "*.bin.index.json", "*.pt", "*.gguf")


def survey(path: str | None) -> Files:
    """Of a model or an adapter. A name on the hub, or a URL, has no marks."""
    if not path or not os.path.exists(path):
        return Files()
    if not os.path.isdir(path):
        return Files(path, _marks(Path(path).parent, [Path(path)]))
    folder = Path(path)
    # As the loader chooses. A trainer's folder also has its optimizer's state in `.pt` files.
    weights = _matching(folder, _SAFETENSORS) or _matching(folder, _OTHER_WEIGHTS)
    return Files(path, _marks(folder, weights | _matching(folder, _SETTINGS)))


def survey_model(path: str | None, tokenizer_dir: str | None, numerics: str) -> Files:
    folder = Path(tokenizer_dir or "")
    tokenizer = _marks(folder, _matching(folder, TOKENIZER_PATTERNS)) if tokenizer_dir else ()
    return replace(survey(path), tokenizer=tokenizer, numerics=numerics)


def survey_update(path: str, served: Files) -> Files:
    """An update leaves the tokenizer and the settings as they are."""
    return replace(survey(path), tokenizer=served.tokenizer, numerics=served.numerics)


def as_loaded(before: Files, after: Files) -> Files:
    """A download adds files during a load. After any other change, nobody knows what was read."""
    if {*before.marks, *before.tokenizer} <= {*after.marks, *after.tokenizer}:
        return after
    return replace(after, marks=(FileMark("changed during the load", "", 0, 0, time.time_ns()),))


def _matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    with contextlib.suppress(OSError):
        return {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return set()


def _marks(folder: Path, paths: Iterable[Path]) -> tuple[FileMark, ...]:
    marks = []
    for path in sorted(paths):
        with contextlib.suppress(OSError):
            stat, role = path.stat(), encodable(str(path.relative_to(folder)))
            real = encodable(os.path.realpath(path))
            marks.append(FileMark(role, real, stat.st_size, stat.st_ino, stat.st_ctime_ns))
    return tuple(marks)
