"""The relay's first process. It carries no call, so that no load can delay its probes."""

import asyncio
import logging
import secrets
import signal
from collections import Counter
from http import HTTPStatus

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route as HttpRoute

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.relay.carriers import Carriers
from smg_grpc_servicer.relay.discovery import Discovery
from smg_grpc_servicer.relay.messages import (
    CarrierReport,
    Condition,
    Counts,
    Layout,
    RelaySettings,
    Route,
)
from smg_grpc_servicer.relay.metrics import Totals, relay_metrics
from smg_grpc_servicer.relay.port_book import PortBook
from smg_grpc_servicer.rpc.http import Collected, HttpPort
from smg_grpc_servicer.signals import ENDING_SIGNALS
from smg_grpc_servicer.tasks import Scope

logger = logging.getLogger(__name__)

_TICK = 0.1
_HAS_STARTED = ("ready", "unready", "unwatched")


class Coordinator:
    def __init__(self, settings: RelaySettings) -> None:
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._book = PortBook(settings.discovery_file, settings.port, len(settings.replicas))
        self._discovery = Discovery(settings, self._book, self._answers)
        self._carriers = Carriers(settings, self._on_report)
        self._totals = Totals()
        # By address.
        self._routes: dict[str, Route] = {}
        self._conditions: dict[str, Condition] = {}
        self._write_error = ""
        self._is_ready = False
        self._signals: list[int] = []

    async def run(self) -> int:
        """Returns the exit code, or raises FatalError."""
        ended = self._loop.create_future()

        def end(error: BaseException) -> None:
            if not ended.done():
                ended.set_exception(error)

        try:
            self._book.save()
        except OSError as error:
            raise FatalError(f"cannot write the --discovery-file: {error}") from None
        for number in ENDING_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                self._loop.add_signal_handler(number, self._on_signal, number)
        http, scope = await self._open_metrics_port(), Scope(end)
        try:
            await self._discovery.look()
            scope.start(self._discovery.look_for_ever())
            scope.start(self._tick_for_ever())
            carrying = scope.start(self._carriers.run())
            await asyncio.wait([ended, carrying], return_when=asyncio.FIRST_COMPLETED)
            await (ended if ended.done() else carrying)
        finally:
            scope.close()
            await http.close()
        return 128 + self._signals[1] if len(self._signals) > 1 else 0

    async def _open_metrics_port(self) -> HttpPort:
        settings = self._settings
        routes = [
            HttpRoute(f"/{name}", self._serve) for name in ("metrics", "liveness", "readiness")
        ]
        http = HttpPort(Starlette(routes=routes), f"\0smg-servicer-relay-{secrets.token_hex(8)}")
        if settings.metrics_port is not None:
            try:
                port = await http.open(settings.metrics_host, settings.metrics_port)
            except OSError as error:
                raise FatalError(f"cannot open the --metrics-port: {error}") from None
            logger.info("metrics and probes are on port %d", port)
        return http

    async def _serve(self, request: Request) -> Response:
        """Called on the port's own loop. No answer comes unless ours is running too."""
        answering = self._respond(request.url.path, request.headers.get("Accept", ""))
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(answering, self._loop))

    async def _respond(self, path: str, accepted: str) -> Response:
        if path == "/metrics":
            known = self._conditions
            replicas = {self._routes[address]: each for address, each in known.items()}
            metrics = relay_metrics(self._settings, self._totals, self._carriers, replicas)
            encode, content_type = choose_encoder(accepted)
            return Response(
                encode(Collected(list(metrics))), headers={"Content-Type": content_type}
            )
        if path == "/readiness" and (self._signals or not self._is_ready):
            reason = "draining\n" if self._signals else "starting\n"
            return PlainTextResponse(reason, HTTPStatus.SERVICE_UNAVAILABLE)
        return PlainTextResponse("ok\n")

    async def _tick_for_ever(self) -> None:
        while True:
            self._lay_out()
            self._save()
            has_all = len(self._carriers.reports) == self._settings.workers
            if has_all and not self._is_ready and len(self._conditions) == len(self._routes):
                self._is_ready = True
                logger.info("relaying for %d replicas", len(self._routes))
            await asyncio.sleep(_TICK)

    def _lay_out(self) -> None:
        entries, routes = self._book.entries, self._routes
        for address, route in list(routes.items()):
            if address not in entries or entries[address].port != route.port:
                del routes[address]
                self._conditions.pop(address, None)
        for address, entry in entries.items():
            if address not in routes:
                ports = Counter(each.carrier for each in routes.values())
                carrier = min(range(self._settings.workers), key=ports.__getitem__)
                name = entry.source.rpartition(":")[0].strip("[]")
                routes[address] = Route(address, name, entry.port, carrier)
        self._carriers.lay_out(Layout(list(routes.values())))

    def _save(self) -> None:
        try:
            self._book.save()
            self._write_error = ""
        except OSError as error:
            if str(error) != self._write_error:
                logger.error("cannot write the --discovery-file: %s", error)
            self._write_error = str(error)

    def _answers(self, address: str) -> bool:
        return self._conditions.get(address) not in ("unreachable", "frozen")

    def _on_report(self, report: CarrierReport) -> None:
        self._totals.add(report.counts)
        _tell_of(report.counts)
        for address, condition in report.conditions.items():
            if address in self._routes and (entry := self._book.entries.get(address)):
                if self._conditions.get(address) != condition:
                    logger.info("port %d: the replica at %s is %s", entry.port, address, condition)
                self._conditions[address] = condition
                entry.is_listed |= condition in _HAS_STARTED

    def _on_signal(self, number: int) -> None:
        """A terminal that closes may send SIGHUP twice."""
        if self._signals and number == signal.SIGHUP:
            return
        self._signals.append(number)
        if len(self._signals) == 1:
            logger.info("draining %d streams", sum(each.streams for each in self._carriers.reports))
        self._carriers.drain(self._settings.drain_timeout if len(self._signals) == 1 else 0)


def _tell_of(counts: Counts) -> None:
    for cause, count in counts.moved.items():
        level = logging.DEBUG if cause == "refused" else logging.INFO
        logger.log(level, "%d streams have moved (%s)", count, cause)
    for loss, count in counts.lost.items():
        logger.warning("%d streams could not move (%s)", count, loss)
