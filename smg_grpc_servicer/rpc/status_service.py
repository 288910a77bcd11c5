"""smg.servicer.v1.Status."""

import asyncio
from collections.abc import Awaitable, Callable

from smg_grpc_servicer.ipc.calls import ReadHistory, Result
from smg_grpc_servicer.proto import status_pb2
from smg_grpc_servicer.proto.status_pb2 import History, ServerStatus, ShmNamespace, WarmupStatus
from smg_grpc_servicer.rpc.board import Board
from smg_grpc_servicer.rpc.health_service import Context

# Watchers take turns, so that however many there are, they leave the loop free for probes.
_BETWEEN_WATCHERS = 0.002


class StatusService:
    DESCRIPTOR = status_pb2.DESCRIPTOR.services_by_name["Status"]

    def __init__(
        self,
        board: Board,
        describe_shm: Callable[[], ShmNamespace],
        ask_supervisor: Callable[[ReadHistory], Awaitable[Result]],
    ) -> None:
        self._ask_supervisor = ask_supervisor
        self._board = board
        self._one_at_a_time = asyncio.Lock()
        self._describe_shm = describe_shm

    async def GetStatus(self, request: object, context: Context) -> ServerStatus:
        return self._board.status()

    async def WatchStatus(self, request: object, context: Context) -> None:
        watch = self._board.watch()
        while True:
            await context.write(self._board.status().SerializeToString())
            await watch.changed()
            async with self._one_at_a_time:
                await asyncio.sleep(_BETWEEN_WATCHERS)

    async def GetWarmupStatus(self, request: object, context: Context) -> WarmupStatus:
        return self._board.status().warmup

    async def GetShmNamespace(self, request: object, context: Context) -> ShmNamespace:
        return self._describe_shm()

    async def GetHistory(self, request: object, context: Context) -> History:
        return History.FromString((await self._ask_supervisor(ReadHistory())).history)
