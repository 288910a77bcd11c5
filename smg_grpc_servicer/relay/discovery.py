"""Keeps the port book in step with the addresses that --replicas stands for.

gRPC's own resolver does not look again while a connection lives, so names are polled.
"""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Callable

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.relay.messages import RelaySettings, Source
from smg_grpc_servicer.relay.port_book import PortBook, can_listen

logger = logging.getLogger(__name__)

_LOOK_EVERY = 1.0
_NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)


def spelled(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Discovery:
    def __init__(
        self, settings: RelaySettings, book: PortBook, answers: Callable[[str], bool]
    ) -> None:
        """`answers` says whether the replica at an address does."""
        self._book = book
        self._answers = answers
        # Each with the port that its position gives it.
        self._names: dict[Source, int] = {}
        self._failures: dict[Source, str] = {}
        sources = [spelled(each.host, each.port) for each in settings.replicas]
        for address in [a for a, entry in book.entries.items() if entry.source not in sources]:
            book.remove(address)
        for port, source in enumerate(settings.replicas, settings.port):
            if not can_listen(port):
                raise FatalError(f"cannot listen on 127.0.0.1:{port} (--port)")
            if _is_an_address(source.host):
                book.pin(sources[port - settings.port], sources[port - settings.port], port)
            else:
                self._names[source] = port

    async def look(self) -> None:
        found = await asyncio.gather(*map(self._resolve, self._names))
        for source, addresses in zip(self._names, found, strict=True):
            if addresses is not None:
                self._update(source, addresses)

    async def look_for_ever(self) -> None:
        while self._names:
            await asyncio.sleep(_LOOK_EVERY)
            await self.look()

    def _update(self, source: Source, addresses: list[str]) -> None:
        book, name = self._book, spelled(source.host, source.port)
        for address in [a for a, entry in book.entries.items() if entry.source == name]:
            # An upgrade to another model deletes the old Service while its pods still serve.
            if address not in addresses and (addresses or not self._answers(address)):
                logger.info("%s no longer has the replica at %s", name, address)
                book.remove(address)
        for address in addresses:
            if address not in book.entries:
                book.add(address, name, self._names[source])

    async def _resolve(self, source: Source) -> list[str] | None:
        """None if the name server did not say."""
        try:
            found = await asyncio.to_thread(
                socket.getaddrinfo, source.host, source.port, type=socket.SOCK_STREAM
            )
        except socket.gaierror as error:
            if self._failures.get(source) != str(error):
                logger.warning("%s has no address: %s", source.host, error.strerror)
            self._failures[source] = str(error)
            return [] if error.errno in _NO_SUCH_NAME else None
        self._failures.pop(source, None)
        # On two stacks, each replica has an address of either kind.
        hosts = {str(each[4][0]) for each in found if each[0] is socket.AF_INET}
        hosts = hosts or {str(each[4][0]) for each in found}
        return [spelled(host, source.port) for host in sorted(hosts, key=ipaddress.ip_address)]


def _is_an_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
