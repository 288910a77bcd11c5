"""Which port stands for which replica, and the file that tells the router.

A port that the router knows must keep its meaning, also when the relay restarts and the router
does not. So the book is kept in a second file beside that one.
"""

import socket
import time
from pathlib import Path

import msgspec

from smg_grpc_servicer.errors import FatalError

# For so long after its replica has gone, a port is given to no other.
_REST_SECONDS = 24 * 3600.0
_LAST_PORT = 65535


class Entry(msgspec.Struct):
    port: int
    # The entry of --replicas that it was found under.
    source: str
    # The router is told of a replica once that has started.
    is_listed: bool = False


class _Pages(msgspec.Struct):
    first_port: int = 0
    # By address.
    entries: dict[str, Entry] = {}
    # When each port's replica went, by the wall clock.
    resting: dict[int, float] = {}


class PortBook:
    def __init__(self, discovery_file: str | None, first_port: int, reserved: int) -> None:
        """The first `reserved` ports are each for the entry of --replicas at that position."""
        self._file = Path(discovery_file) if discovery_file else None
        self._shared_ports = range(first_port + reserved, _LAST_PORT + 1)
        self._written = b""
        self._pages = _Pages(first_port)
        if self._file and (path := _beside(self._file, "ports")).exists():
            try:
                pages = msgspec.json.decode(path.read_bytes(), type=_Pages)
            except (OSError, msgspec.DecodeError) as error:
                raise FatalError(
                    f"cannot read {path}: {error}. Remove it, and restart the router"
                ) from None
            if pages.first_port == first_port:
                self._pages = pages
        self.entries = self._pages.entries

    def pin(self, address: str, source: str, port: int) -> None:
        """For an address that --replicas has as such."""
        for other, entry in list(self.entries.items()):
            if (other == address) != (entry.port == port):
                self.remove(other)
        self.entries.setdefault(address, Entry(port, source)).source = source

    def add(self, address: str, source: str, preferred: int) -> None:
        """Raises FatalError if no port is left."""
        now, resting = time.time(), self._pages.resting
        for port in [port for port, since in resting.items() if now - since > _REST_SECONDS]:
            del resting[port]
        taken = {*resting, *(each.port for each in self.entries.values())}
        free = (p for p in (preferred, *self._shared_ports) if p not in taken and can_listen(p))
        if (found := next(free, None)) is None:
            raise FatalError(f"no port is left for {address}: lower --port")
        self.entries[address] = Entry(found, source)

    def remove(self, address: str) -> None:
        self._pages.resting[self.entries.pop(address).port] = time.time()

    def save(self) -> None:
        """Raises OSError."""
        pages = msgspec.json.encode(self._pages)
        if self._file is None or (pages == self._written and self._file.exists()):
            return
        ports = sorted(each.port for each in self.entries.values() if each.is_listed)
        workers = [{"url": f"grpc://127.0.0.1:{port}"} for port in ports]
        _write_whole(_beside(self._file, "ports"), pages)
        _write_whole(self._file, msgspec.json.encode({"version": 1, "workers": workers}))
        self._written = pages


def can_listen(port: int) -> bool:
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind(("127.0.0.1", port))
        except (OSError, OverflowError):
            return False
    return True


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}.{suffix}")


def _write_whole(path: Path, content: bytes) -> None:
    draft = _beside(path, "draft")
    draft.write_bytes(content)
    draft.replace(path)
