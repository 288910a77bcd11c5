"""Shortens an encoder's input as its tokenizer would: the special tokens stay."""

import itertools
from collections.abc import Collection, Sequence


def kept_ranges(ids: Sequence[int], special: Collection[int], limit: int) -> list[range]:
    """The positions that remain of `ids`, which is longer than `limit`."""
    texts = _texts(ids, special)
    room = limit - (len(ids) - sum(map(len, texts or ())))
    if not texts or room < len(texts):
        closing = int(ids[-1] in special)
        return [range(limit - closing), range(len(ids) - closing, len(ids))]
    # The tokenizer stops reading each text at the limit, and so takes two longer ones for equal.
    lengths = _shares([min(len(text), limit) for text in texts], room)
    kept, start = [], 0
    for text, length in zip(texts, lengths, strict=True):
        kept.append(range(start, text.start + length))
        start = text.stop
    return [*kept, range(start, len(ids))]


def _texts(ids: Sequence[int], special: Collection[int]) -> list[range] | None:
    """The one or two stretches between special tokens; None if the input has another form."""
    marks = itertools.compress(itertools.count(), map(special.__contains__, ids))
    # The most that any tokenizer adds to a pair is four.
    bounds = [-1, *itertools.islice(marks, 5), len(ids)]
    texts = [range(a + 1, b) for a, b in itertools.pairwise(bounds) if b > a + 1]
    return texts if len(bounds) <= 6 and len(texts) <= 2 else None


def _shares(lengths: list[int], room: int) -> list[int]:
    """The longer text is cut first. If both are, the longer gets an odd token."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
