"""Lets one scheduler batch leave in a few packets, not in one for each stream.

gRPC makes a system call for each message, and offers no way to gather them. So a connection that
carries many streams is corked while a batch is written. gRPC does not give out its sockets either,
so they are looked up by port. Without /proc, nothing is found and nothing is corked.
"""

import contextlib
import os
import socket
from collections import Counter
from collections.abc import Iterator

# For fewer streams or messages, two more system calls save too little.
WORTH_A_CORK = 8
# Searching through more would cost more than it saves.
_MOST_DESCRIPTORS = 512


class Corks:
    def __init__(self, port: int) -> None:
        self._port = port
        self._streams: Counter[str] = Counter()
        # Borrowed: gRPC may close one at any time, and its number may be reused. Corking and
        # uncorking the wrong socket is harmless, but closing it would not be.
        self._sockets: dict[str, list[socket.socket]] = {}

    @contextlib.contextmanager
    def stream_to(self, peer: str) -> Iterator[None]:
        """`peer` is as gRPC names it, such as `ipv4:10.0.0.1:40312`."""
        self._streams[peer] += 1
        if self._streams[peer] == WORTH_A_CORK and peer not in self._sockets:
            self._sockets[peer] = list(_borrow_sockets(self._port, peer.rpartition(":")[2]))
        try:
            yield
        finally:
            self._streams[peer] -= 1
            if not self._streams[peer]:
                del self._streams[peer]
                for borrowed in self._sockets.pop(peer, ()):
                    borrowed.detach()

    @contextlib.contextmanager
    def corked(self) -> Iterator[None]:
        """The block must not await."""
        self._set(True)
        try:
            yield
        finally:
            self._set(False)

    def _set(self, corked: bool) -> None:
        for sockets in self._sockets.values():
            for borrowed in sockets:
                with contextlib.suppress(OSError):
                    borrowed.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, corked)


def _borrow_sockets(port: int, peer_port: str) -> Iterator[socket.socket]:
    try:
        names = os.listdir("/proc/self/fd")
    except OSError:
        return
    for name in names if len(names) <= _MOST_DESCRIPTORS else ():
        try:
            candidate = socket.socket(fileno=int(name))
        except OSError:
            continue
        if _joins(candidate, port, peer_port):
            yield candidate
        else:
            candidate.detach()


def _joins(candidate: socket.socket, port: int, peer_port: str) -> bool:
    try:
        return (
            candidate.family in (socket.AF_INET, socket.AF_INET6)
            and candidate.getsockname()[1] == port
            and str(candidate.getpeername()[1]) == peer_port
        )
    except OSError:
        return False
