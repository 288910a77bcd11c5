"""The blocks that one rank's cache holds now, as far as its events have told."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

Event = dict[str, Any]
# For each medium, every live block's hash and the packed event that stored it.
Index = dict[str | None, dict[int, bytes]]

CLEARED: Event = {"type": "AllBlocksCleared"}
# An event is translated in one go, while no token is passed on.
_TOKENS_PER_EVENT = 512


class _Batch(msgspec.Struct, array_like=True):
    timestamp: float
    events: list[msgspec.Raw]


class _Change(msgspec.Struct):
    """An event without its tokens, which only a snapshot needs."""

    type: str
    block_hashes: list[int] = []
    medium: str | None = None


_decode_batch = msgspec.msgpack.Decoder(_Batch).decode
_decode_change = msgspec.msgpack.Decoder(_Change).decode


class LiveBlocks:
    def __init__(self) -> None:
        self._index: Index = {}

    def apply(self, payload: bytes) -> None:
        """Raises msgspec.DecodeError for a batch that is not as SGLang publishes them."""
        for packed in _decode_batch(payload).events:
            change = _decode_change(packed)
            blocks = self._index.setdefault(change.medium, {})
            if change.type == "BlockStored":
                blocks.update(dict.fromkeys(change.block_hashes, bytes(packed)))
            elif change.type == "BlockRemoved":
                for block_hash in change.block_hashes:
                    blocks.pop(block_hash, None)
            elif change.type == CLEARED["type"]:
                self._index.clear()

    def copy(self) -> Index:
        return {medium: blocks.copy() for medium, blocks in self._index.items()}


def snapshot_events(index: Index) -> Iterator[Event | None]:
    """A clear, then an event for every live block, parents before children.

    None stands between them wherever work was done, so that the caller can pause.
    """
    yield CLEARED
    stretches = (stretch for blocks in index.values() for stretch in _live_stretches(blocks))
    yield from _parents_first(stretches)


def _live_stretches(blocks: dict[int, bytes]) -> Iterator[Event]:
    """What is left of each stored event, in small pieces."""
    for packed in dict.fromkeys(blocks.values()):
        event = msgspec.msgpack.decode(packed)
        hashes, size = event["block_hashes"], event["block_size"]
        parents = [event.get("parent_block_hash"), *hashes]
        most = max(1, _TOKENS_PER_EVENT // size)
        pieces = [(blocks.get(each) == packed, at // most) for at, each in enumerate(hashes)]
        start = 0
        for (is_live, _), piece in itertools.groupby(pieces):
            end = start + len(list(piece))
            if is_live:
                yield event | {
                    "parent_block_hash": parents[start],
                    "block_hashes": hashes[start:end],
                    "token_ids": event["token_ids"][start * size : end * size],
                }
            start = end


def _parents_first(events: Iterable[Event]) -> Iterator[Event | None]:
    """A block can move to another medium, and so be stored again after its children."""
    known: set[int | None] = {None}
    waiting: dict[int | None, list[Event]] = {}
    for event in events:
        yield None
        waiting.setdefault(event["parent_block_hash"], []).append(event)
        ready = [event["parent_block_hash"]] if event["parent_block_hash"] in known else []
        while ready:
            for child in waiting.pop(ready.pop(), ()):
                yield child
                known.update(child["block_hashes"])
                ready += child["block_hashes"]
    yield from itertools.chain.from_iterable(waiting.values())
