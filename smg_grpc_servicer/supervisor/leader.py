"""How a follower tells that node 0 is gone. A lost machine closes none of its connections."""

import asyncio
import time

Address = tuple[str, int]


async def leader_is_gone(rendezvous: Address, patience: float) -> None:
    """Returns once the port that node 0's first scheduler holds has been silent for that long."""
    answered_at = time.monotonic()
    while time.monotonic() - answered_at < patience:
        try:
            async with asyncio.timeout(patience / 3):
                _, writer = await asyncio.open_connection(*rendezvous)
        except OSError:
            pass
        else:
            writer.close()
            answered_at = time.monotonic()
        await asyncio.sleep(patience / 5)
