"""Bearer tokens: which calls need which key."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.health.verdicts import SCHEDULER_SERVICE
from smg_grpc_servicer.rpc.health_service import Context
from smg_grpc_servicer.rpc.server import CountCall
from smg_grpc_servicer.settings import Settings

_OPEN = ("/grpc.health.v1.Health/", f"/{SCHEDULER_SERVICE}/HealthCheck")
_CONTROL = ("FlushCache", "StartProfile", "StopProfile", "LoadLoRAAdapter", "UnloadLoRAAdapter")


def authorize(settings: Settings, authorization: str, *, is_control: bool) -> None:
    scheme, _, token = authorization.partition(" ")

    def presents(key: str | None) -> bool:
        if key is None or scheme.lower() != "bearer":
            return False
        return hmac.compare_digest(token.strip().encode(), key.encode())

    if is_control and settings.admin_api_key:
        if presents(settings.admin_api_key):
            return
        message = "this call needs the --admin-api-key as a bearer token"
        raise RequestError(
            "PERMISSION_DENIED" if presents(settings.api_key) else "UNAUTHENTICATED", message
        )
    if settings.api_key and not (presents(settings.api_key) or presents(settings.admin_api_key)):
        raise RequestError("UNAUTHENTICATED", "this call needs the --api-key as a bearer token")


class KeyCheck(grpc.aio.ServerInterceptor):
    def __init__(self, settings: Settings, count: CountCall) -> None:
        self._settings = settings
        self._count = count

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        path = handler_call_details.method
        handler = await continuation(handler_call_details)
        if handler is None or path.startswith(_OPEN):
            return handler
        service, _, method = path[1:].partition("/")
        authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
        try:
            authorize(self._settings, str(authorization), is_control=method in _CONTROL)
        except RequestError as error:
            if service == SCHEDULER_SERVICE:
                self._count(method, error.code)
            return _refusal(error)
        return handler


def _refusal(error: RequestError) -> Any:
    async def refuse(requests: object, context: Context) -> None:
        await context.abort(grpc.StatusCode[error.code], error.message)

    # A streaming handler starts without waiting for the request's body.
    return grpc.stream_stream_rpc_method_handler(refuse)
