"""Opens the supervisor's own doors: the health port, the metrics port and the admin socket."""

from collections.abc import Callable

import grpc

from smg_grpc_servicer.control.service import AdminService, Perform
from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.answering import Answerer
from smg_grpc_servicer.ipc.calls import Call
from smg_grpc_servicer.ipc.link import Link, listen
from smg_grpc_servicer.proto.status_pb2 import ShmNamespace
from smg_grpc_servicer.rpc.auth import guards
from smg_grpc_servicer.rpc.board import Board
from smg_grpc_servicer.rpc.connection_limiter import ConnectionLimiter
from smg_grpc_servicer.rpc.health_service import HealthService
from smg_grpc_servicer.rpc.http import HttpPort
from smg_grpc_servicer.rpc.server import build_server
from smg_grpc_servicer.rpc.status_service import StatusService
from smg_grpc_servicer.supervisor.routes import Metrics, Routes

_MOST_HEALTH_CLIENTS = 2048


class SidePorts:
    def __init__(
        self,
        instance: Instance,
        board: Board,
        describe_shm: Callable[[], ShmNamespace],
        perform: Perform,
    ) -> None:
        self._instance = instance
        self._perform = perform
        self._http: HttpPort | None = None
        self._server: grpc.aio.Server = build_server(
            [
                HealthService(board),
                StatusService(board, describe_shm, perform),
                AdminService(perform),
            ],
            [("grpc.so_reuseport", 0)],
            **guards(instance.settings, lambda *call: None, opens_public=True),
        )

    async def open(
        self, own_metrics: Metrics, engine_metrics: Metrics
    ) -> tuple[int | None, int | None]:
        """Returns the health port and the metrics port. `engine_metrics` is called off the loop."""
        instance, settings = self._instance, self._instance.settings
        name, health_port, metrics_port = f"smg-servicer-{instance.id}-health", None, None
        answerer = Answerer(self._perform)
        await listen(instance.admin_socket, lambda: Link(Call, answerer.on_call, lambda link: None))
        try:
            self._server.add_insecure_port(f"unix-abstract:{name}")
            await self._server.start()
            if settings.health_port is not None:
                limiter = ConnectionLimiter(
                    settings.host, settings.health_port, f"\0{name}", _MOST_HEALTH_CLIENTS
                )
                health_port = limiter.port
            if settings.metrics_port is not None:
                routes = Routes(settings, own_metrics, engine_metrics, self._perform)
                self._http = HttpPort(routes.application, f"\0smg-servicer-{instance.id}-metrics")
                metrics_port = await self._http.open(settings.host, settings.metrics_port)
        except (RuntimeError, OSError) as error:
            raise FatalError(f"cannot open the health or metrics port: {error}") from None
        return health_port, metrics_port

    async def close(self) -> None:
        if self._http is not None:
            await self._http.close()
        await self._server.stop(None)
