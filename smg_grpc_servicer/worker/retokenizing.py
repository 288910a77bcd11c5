"""Undoes the padding and cutting that were saved in an embedding model's tokenizer.json.

`transformers` ignores those two settings, and the router applies them: it makes every text 128
tokens for MiniLM. A request has no attention mask, so the padding would be embedded as text.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer

from smg_grpc_servicer.errors import invalid

# How much of a text is read, for each token that may be kept. The second is for sparse texts.
_CHARACTERS_PER_TOKEN = (16, 256)


class _Saved(msgspec.Struct):
    padding: dict[str, Any] | None = None
    truncation: dict[str, Any] | None = None


def retokenized(text: str, ids: Sequence[int], folder: str | None, limit: int) -> list[int] | None:
    """The text's own tokens, if `ids` are what the saved settings made of it."""
    saved = _saved_settings(folder) if ids else _Saved()
    is_padded = saved.padding and saved.padding["pad_id"] in (ids[0], ids[-1])
    is_cut = saved.truncation and saved.truncation["max_length"] == len(ids)
    if not (is_padded or is_cut):
        return None
    tokenizer, padding, truncation = _tokenizer(folder)
    side = truncation["direction"] if truncation else "right"
    for characters in _CHARACTERS_PER_TOKEN:
        length = characters * max(limit, len(ids))
        part = text[:length] if side == "right" else text[-length:]
        # The caller's tokenizer would have cut the text, so it is cut here too, at the true limit.
        _configure(tokenizer, None, truncation and {"max_length": limit, "direction": side})
        encoding = tokenizer.encode(part)
        if part == text or len(encoding) >= limit:
            _configure(tokenizer, padding, truncation)
            return list(encoding.ids) if tokenizer.encode(part).ids == list(ids) else None
    raise invalid(f"original_text has fewer than {limit} tokens in {length} characters")


def _configure(tokenizer: Any, padding: Any, truncation: Any) -> None:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if padding:
        tokenizer.enable_padding(**padding)
    if truncation:
        tokenizer.enable_truncation(**truncation)


@functools.cache
def _saved_settings(folder: str | None) -> _Saved:
    if folder is None or not (file := Path(folder, "tokenizer.json")).exists():
        return _Saved()
    return msgspec.json.decode(file.read_bytes(), type=_Saved)


# Only when a request needs it, since a large vocabulary would double a worker's memory.
@functools.cache
def _tokenizer(folder: str) -> tuple[Any, Any, Any]:
    tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    return tokenizer, tokenizer.padding, tokenizer.truncation
