"""Opens the supervisor's own doors: the health port, the metrics port and the admin socket."""

from collections.abc import Callable

import grpc
from prometheus_client.core import Metric

from smg_grpc_servicer.control.service import AdminService, Perform
from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.answering import Answerer
from smg_grpc_servicer.ipc.calls import Call
from smg_grpc_servicer.ipc.link import Link, listen
from smg_grpc_servicer.proto.status_pb2 import ShmNamespace
from smg_grpc_servicer.rpc.auth import guards
from smg_grpc_servicer.rpc.board import Board
from smg_grpc_servicer.rpc.health_service import HealthService
from smg_grpc_servicer.rpc.server import build_server
from smg_grpc_servicer.rpc.status_service import StatusService
from smg_grpc_servicer.supervisor.connection_limiter import ConnectionLimiter
from smg_grpc_servicer.supervisor.http import MetricsServer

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
        self._server: grpc.aio.Server = build_server(
            [
                HealthService(board),
                StatusService(board, describe_shm, perform),
                AdminService(perform),
            ],
            [("grpc.so_reuseport", 0)],
            **guards(instance.settings, lambda method, code: None, opens_public=True),
        )

    async def open(self, metrics: Callable[[], list[Metric]]) -> tuple[int | None, int | None]:
        """Returns the health port and the metrics port."""
        instance, settings = self._instance, self._instance.settings
        name, health_port, metrics_port = f"smg-servicer-{instance.id}-health", None, None
        answerer = Answerer(self._perform)
        await listen(instance.admin_socket, lambda: Link(Call, answerer.on_call, lambda link: None))
        try:
            self._server.add_insecure_port(f"unix-abstract:{name}")
            await self._server.start()
            if settings.health_port is not None:
                door = ConnectionLimiter(
                    settings.host, settings.health_port, f"\0{name}", _MOST_HEALTH_CLIENTS
                )
                health_port = door.port
            if settings.metrics_port is not None:
                metrics_port = MetricsServer(instance, metrics, self._perform).door.port
        except (RuntimeError, OSError) as error:
            raise FatalError(f"cannot open the health or metrics port: {error}") from None
        return health_port, metrics_port

    async def close(self) -> None:
        await self._server.stop(None)
