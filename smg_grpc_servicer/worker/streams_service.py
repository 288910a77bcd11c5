"""smg.servicer.v1.Streams: what lets a stream go on at another replica."""

import asyncio
import contextlib
import time

from smg_grpc_servicer.ipc.manager_client import ManagerClient
from smg_grpc_servicer.proto import streams_pb2
from smg_grpc_servicer.proto.streams_pb2 import ReplicaState, ResumeRequest
from smg_grpc_servicer.rpc.board import Board
from smg_grpc_servicer.rpc.health_service import Context
from smg_grpc_servicer.worker.corks import Corks
from smg_grpc_servicer.worker.requests.visits import Visit
from smg_grpc_servicer.worker.scheduler_service import SchedulerService

# A relay takes a longer silence for a freeze.
_HEARTBEAT = 0.5
_WATCH_SECONDS = 5.0


class StreamsService:
    DESCRIPTOR = streams_pb2.DESCRIPTOR.services_by_name["Streams"]

    def __init__(
        self, scheduler: SchedulerService, board: Board, manager: ManagerClient, corks: Corks
    ) -> None:
        self._scheduler = scheduler
        self._board = board
        self._manager = manager
        self._corks = corks
        self.parsed_bytes = scheduler.parsed_bytes

    async def Resume(self, resume: ResumeRequest, context: Context) -> None:
        visits = self._scheduler.visits
        with (
            Visit(visits, "Resume", resume.request.request_id, context) as visit,
            self._corks.stream_to(context.peer()),
        ):
            call = self._scheduler.admit().resume(resume, context.write, visit)
            del resume
            await call

    async def WatchReplica(self, request: object, context: Context) -> None:
        watch, sent, sent_at = self._board.watch(), None, 0.0
        ends_at = time.monotonic() + _WATCH_SECONDS
        while (now := time.monotonic()) < ends_at:
            if (state := self._state()) != sent or now - sent_at >= _HEARTBEAT:
                await context.write(state)
                sent, sent_at = state, now
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT):
                    await watch.changed()

    def _state(self) -> bytes:
        bulletin, inference = self._scheduler.bulletin, self._scheduler.inference
        is_ready = self._passes("readiness") and not (bulletin.refusal or bulletin.is_recovering)
        return ReplicaState(
            has_started=self._passes("startup"),
            is_ready=is_ready and not bulletin.is_gated,
            weights_ids=self._manager.gate.weights_ids,
            requests_in_flight=bulletin.in_flight,
            free_tickets=inference.held.free_tickets if inference else (),
            convicted=bulletin.quarantined,
            is_stuck=bulletin.is_stuck,
        ).SerializeToString(deterministic=True)

    def _passes(self, service: str) -> bool:
        verdict = self._board.verdict(service)
        return verdict is not None and verdict.serving
