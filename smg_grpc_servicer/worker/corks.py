"""Lets one scheduler batch leave in a few packets, not in one for each stream.

gRPC makes a system call for each message, and offers no way to gather them. So a connection that
carries many streams is corked while a batch is written. gRPC does not give out its sockets either,
so they are looked up by port. Without /proc, nothing is found and nothing is corked.
"""

import contextlib
import os
import socket
import stat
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
        # Duplicates, so that nothing of ours can close a descriptor that gRPC owns.
        self._sockets: dict[str, list[socket.socket]] = {}

    @contextlib.contextmanager
    def stream_to(self, peer: str) -> Iterator[None]:
        """`peer` is as gRPC names it, such as `ipv4:10.0.0.1:40312`."""
        self._streams[peer] += 1
        if self._streams[peer] == WORTH_A_CORK and peer not in self._sockets:
            self._sockets[peer] = list(_duplicate_sockets(self._port, peer.rpartition(":")[2]))
        try:
            yield
        finally:
            self._streams[peer] -= 1
            if not self._streams[peer]:
                del self._streams[peer]
                for duplicate in self._sockets.pop(peer, ()):
                    duplicate.close()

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
            for duplicate in sockets:
                with contextlib.suppress(OSError):
                    duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, corked)


def _duplicate_sockets(port: int, peer_port: str) -> Iterator[socket.socket]:
    try:
        names = os.listdir("/proc/self/fd")
    except OSError:
        return
    for name in names if len(names) <= _MOST_DESCRIPTORS else ():
        try:
            if not stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                continue
            candidate = socket.socket(fileno=os.dup(int(name)))
        except OSError:
            continue
        if _joins(candidate, port, peer_port):
            yield candidate
        else:
            candidate.close()


def _joins(candidate: socket.socket, port: int, peer_port: str) -> bool:
    try:
        return (
            candidate.family in (socket.AF_INET, socket.AF_INET6)
            and candidate.getsockname()[1] == port
            and str(candidate.getpeername()[1]) == peer_port
        )
    except OSError:
        return False
