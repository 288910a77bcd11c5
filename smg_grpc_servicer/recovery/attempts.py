"""A request is one stream to its client, and one or more attempts behind it."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class Attempt:
    """One try of a request on one engine."""

    run: int
    # The worker's key for each sample.
    keys: range
    # From its first token on, the number of the weights that it runs on.
    weights: int | None = None


def made_by(attempts: Sequence[Attempt]) -> int | None:
    """An attempt that has made no token, as on an engine that died at once, changes nothing."""
    return next((each.weights for each in reversed(attempts) if each.weights is not None), None)
