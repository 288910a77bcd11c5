"""What a check can come to."""

from collections.abc import Awaitable, Callable
from typing import Literal

import msgspec


class Finding(msgspec.Struct):
    result: Literal["passed", "failed", "not run", "does not apply"]
    # For a bug report, so never with a prompt or the text of an answer.
    detail: str
    figures: dict[str, float] = {}


# The rest of a check, which runs once the server has left the devices to the offline Engine.
Comparison = Callable[[], Awaitable[Finding]]


class CheckError(Exception):
    """The check has failed, for the reason in the message."""


class DoesNotApplyError(Exception):
    """The model or the flags rule out what the check would try."""


def passed(detail: str, **figures: float) -> Finding:
    return Finding("passed", detail, figures)
