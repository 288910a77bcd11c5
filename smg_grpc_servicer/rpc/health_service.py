"""grpc.health.v1.Health, and the router's HealthCheck. Both only read the board."""

from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.rpc.board import Board

Context = grpc.aio.ServicerContext[Any, Any]


class HealthService:
    DESCRIPTOR = health_pb2.DESCRIPTOR.services_by_name["Health"]

    def __init__(self, board: Board) -> None:
        self._board = board

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        response = self._response(request.service)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            known = ", ".join(repr(verdict.service) for verdict in self._board.status().verdicts)
            raise RequestError("NOT_FOUND", f"unknown service; the known ones are {known}")
        return response

    async def Watch(self, request: HealthCheckRequest, context: Context) -> None:
        watch = self._board.watch(verdicts_only=True)
        sent = None
        while True:
            response = self._response(request.service)
            if response != sent:
                await context.write(response.SerializeToString())
                sent = response
            await watch.changed()

    async def List(self, request: Any, context: Context) -> Any:
        services = [verdict.service for verdict in self._board.status().verdicts]
        response_class = getattr(health_pb2, "HealthListResponse")  # noqa: B009 - stubs lack it
        return response_class(statuses={name: self._response(name) for name in services})

    def _response(self, service: str) -> HealthCheckResponse:
        verdict = self._board.verdict(service)
        if verdict is None:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if verdict.serving else "NOT_SERVING")


def router_health(board: Board) -> pb.HealthCheckResponse:
    startup, readiness = board.verdict("startup"), board.verdict("readiness")
    assert startup is not None
    assert readiness is not None
    if not startup.serving:
        # The router registers a worker on any OK reply, healthy or not.
        raise RequestError("UNAVAILABLE", readiness.reason)
    return pb.HealthCheckResponse(healthy=readiness.serving, message=readiness.reason)
