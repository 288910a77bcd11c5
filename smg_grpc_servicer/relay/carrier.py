"""A process that carries calls. It has some of the relay's ports, and watches every replica."""

import asyncio
import logging
import socket
import sys

import uvloop

from smg_grpc_servicer.ipc.link import Link
from smg_grpc_servicer.logs.lines import configure_logging
from smg_grpc_servicer.logs.outlet import never_block_on_stderr
from smg_grpc_servicer.logs.requests import RequestLines
from smg_grpc_servicer.outcomes import Patience
from smg_grpc_servicer.relay.fleet import Fleet
from smg_grpc_servicer.relay.messages import (
    CarrierReport,
    Counts,
    Drain,
    Layout,
    RelaySettings,
    Route,
)
from smg_grpc_servicer.relay.mover import Mover
from smg_grpc_servicer.relay.port import Port
from smg_grpc_servicer.relay.replica import Replica
from smg_grpc_servicer.relay.stream import Carriage, RelayedStream
from smg_grpc_servicer.relay.transcript import Budget
from smg_grpc_servicer.rpc.tuning import HeapTrimmer, new_threads_do_not_preempt
from smg_grpc_servicer.signals import leave_ending_to_the_supervisor
from smg_grpc_servicer.tasks import Scope
from smg_grpc_servicer.waiting import wait_for

logger = logging.getLogger("smg_grpc_servicer.relay.carrier")

_TICK = 0.1
# For the router to read that a port has gone.
_LINGER = 10.0
_LISTEN_AGAIN_AFTER = 5.0


class Carrier:
    def __init__(self, number: int, settings: RelaySettings, link: Link, scope: Scope) -> None:
        self._number = number
        self._link = link
        self._scope = scope
        fleet = self._fleet = Fleet()
        budget = Budget((settings.max_kept_mib << 20) // settings.workers, self._count_unprotected)
        lines = RequestLines(f"carrier {number}", settings.log_format)
        mover, patience = Mover(fleet, settings.move_tokens), Patience(settings.freeze_timeout)
        self._shared = Carriage(settings, fleet, mover, budget, Counts(), lines, patience)
        self._routes: set[Route] = set()
        # These two also have those that have left the layout, and still carry streams.
        self._replicas: set[Replica] = set()
        self._ports: dict[Port, Route] = {}
        self._was_troubled = False
        self._heap = HeapTrimmer()
        scope.start(self._tick_for_ever())

    def follow(self, layout: Layout) -> None:
        earlier, self._routes = self._routes, set(layout.routes)
        for route in earlier - self._routes:
            del self._fleet.replicas[route.address]
        for route in self._routes - earlier:
            with new_threads_do_not_preempt():
                replica = Replica(route, self._shared.settings)
            self._fleet.replicas[route.address] = replica
            self._scope.start(self._keep(route, replica))

    async def drain(self, seconds: float) -> None:
        for port in self._ports:
            port.is_draining = True
        await wait_for(lambda: all(port.is_idle for port in self._ports), seconds)

    async def close(self) -> None:
        await asyncio.gather(*(port.close() for port in self._ports))
        self._shared.lines.close()
        self._report()

    async def _keep(self, route: Route, replica: Replica) -> None:
        """For as long as the layout has it, or a stream needs it."""
        fleet, port = self._fleet, None

        def is_wanted() -> bool:
            return fleet.replicas.get(route.address) is replica

        self._replicas.add(replica)
        watching = self._scope.start(
            replica.watch(lambda state: fleet.note_convictions(state.convicted))
        )
        while is_wanted():
            if route.carrier == self._number and port is None:
                port = await self._listen(route, replica)
            await asyncio.sleep(1 if port or route.carrier != self._number else _LISTEN_AGAIN_AFTER)
        await asyncio.sleep(_LINGER)
        while (port and not port.is_idle) or any(s.replica is replica for s in self._streams()):  # noqa: ASYNC110
            await asyncio.sleep(1)
        if port is not None:
            await port.close()
            del self._ports[port]
        watching.cancel()
        self._replicas.remove(replica)
        await replica.channel.close()

    async def _listen(self, route: Route, replica: Replica) -> Port | None:
        try:
            port = Port(route.port, replica, self._shared)
        except RuntimeError:
            logger.error("cannot listen on 127.0.0.1:%d for %s", route.port, route.address)
            return None
        await port.open()
        self._ports[port] = route
        return port

    def _streams(self) -> list[RelayedStream]:
        return [stream for port in self._ports for stream in port.streams]

    async def _tick_for_ever(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            for replica in self._replicas:
                replica.tick(_TICK)
            self._look_at_streams()
            self._shared.mover.look_soon()
            self._report()
            self._heap.trim_if_grown()

    def _look_at_streams(self) -> None:
        free = frozenset(t for each in self._replicas for t in each.state.free_tickets)
        is_troubled = bool(free) or any(each.condition == "frozen" for each in self._replicas)
        # Once more afterwards, so that those which no longer need to leave stay.
        for stream in self._streams() if is_troubled or self._was_troubled else ():
            if stream.replica is not None:
                stream.look_at_its_replica(free)
        self._was_troubled = is_troubled

    def _count_unprotected(self) -> None:
        self._shared.counts.unprotected += 1

    def _report(self) -> None:
        shared, replicas = self._shared, self._fleet.replicas
        conditions = {
            route.address: replicas[route.address].condition
            for route in self._ports.values()
            if route in self._routes
        }
        streams = sum(len(port.streams) for port in self._ports)
        report = CarrierReport(
            shared.counts, streams, len(shared.mover), shared.budget.used, conditions
        )
        if not self._link.backlog:
            self._link.send(report)
            shared.counts = Counts()


async def _run(number: int) -> None:
    """Its link to the coordinator is its standard input. It ends when that does."""
    loop = asyncio.get_running_loop()
    orders: asyncio.Queue[RelaySettings | Layout | Drain | BaseException | None] = asyncio.Queue()
    link = Link(
        RelaySettings | Layout | Drain,
        lambda link, message: orders.put_nowait(message),
        lambda link: orders.put_nowait(None),
    )
    await loop.connect_accepted_socket(lambda: link, socket.socket(fileno=0))
    settings, scope = await orders.get(), Scope(orders.put_nowait)
    if not isinstance(settings, RelaySettings):
        return
    configure_logging(f"carrier {number}", settings.log_level, settings.log_format)
    carrier = Carrier(number, settings, link, scope)
    while (order := await orders.get()) is not None:
        match order:
            case Layout():
                carrier.follow(order)
            case Drain():
                draining = scope.start(carrier.drain(order.seconds))
                draining.add_done_callback(lambda task: orders.put_nowait(None))
            case BaseException():
                raise order
    await carrier.close()
    scope.close()


if __name__ == "__main__":
    leave_ending_to_the_supervisor()
    never_block_on_stderr()
    uvloop.run(_run(int(sys.argv[1])))
