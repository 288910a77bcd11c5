"""Reads a ZeroMQ socket from the event loop, without a task or a future for each message."""

import asyncio
from collections.abc import Callable
from typing import cast

import zmq

# So that a flood of output cannot keep the loop from its other work.
_MESSAGES_AT_ONCE = 64
_POLLIN = int(zmq.POLLIN)


def read_forever(socket: "zmq.Socket[bytes]", read_one: Callable[[], None]) -> None:
    """Call `read_one` whenever a message waits."""
    loop = asyncio.get_running_loop()

    def drain() -> None:
        # The descriptor is edge-triggered: it fires again only once EVENTS has shown nothing.
        for _ in range(_MESSAGES_AT_ONCE):
            if not cast(int, socket.getsockopt(zmq.EVENTS)) & _POLLIN:
                return
            read_one()
        loop.call_soon(drain)

    loop.add_reader(socket.fileno(), drain)
    loop.call_soon(drain)
