"""Has the schedulers tell their tokenizer's special tokens, so that the manager need load none."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from smg_grpc_servicer.sglang.patches.patching import require, wrap
from smg_grpc_servicer.sglang.seam import Sglang

_NAMES = ("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id", "pad_token_id")
_FILE = "special-tokens"


def tell_special_tokens(sgl: Sglang, directory: str) -> None:
    # In a file, since the data-parallel controller passes on only the fields that it knows.
    @wrap(sgl.Scheduler, "get_init_info")
    def written_first(describe: Any, scheduler: Any) -> Any:
        tokenizer = require(scheduler, "tokenizer")
        draft = Path(directory, f"{_FILE}-{os.getpid()}")
        text = json.dumps({name: getattr(tokenizer, name, None) for name in _NAMES})
        # A restart seldom has anything new to write, and so needs no room on the disk.
        if json.dumps(read_special_tokens(directory)) != text:
            draft.write_text(text)
            draft.replace(Path(directory, _FILE))
        return describe(scheduler)


def read_special_tokens(directory: str) -> dict[str, int | None]:
    """Call it once the schedulers are ready."""
    with contextlib.suppress(FileNotFoundError):
        return dict(json.loads(Path(directory, _FILE).read_text()))
    return {}
