"""Holds garbage collection back while SGLang is imported, where it takes a quarter of the time."""

import ctypes
import gc

_USUAL = gc.get_threshold()
_RARE = (2_000_000, *_USUAL[1:])


def postpone_collections() -> None:
    gc.set_threshold(*_RARE)


def resume_collections(*, in_a_hurry: bool = False) -> None:
    """A hurry saves a second, and keeps the imports' garbage."""
    if gc.get_threshold() == _RARE:
        if not in_a_hurry:
            gc.collect()
        # What the imports made stays, so later collections need not walk it.
        gc.freeze()
        gc.set_threshold(*_USUAL)


def settle_heap() -> None:
    """After the load: give back what it left, and spare later collections all that stays."""
    gc.collect()
    gc.freeze()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
