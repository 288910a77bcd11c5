"""Waits for a condition that has too many causes to give each an event."""

import asyncio
import math
import time
from collections.abc import Callable

_POLL = 0.01


async def wait_for(condition: Callable[[], object], seconds: float = math.inf) -> bool:
    """Whether it came true in time."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_POLL)
    return bool(condition())
