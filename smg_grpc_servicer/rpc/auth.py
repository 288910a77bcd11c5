"""Bearer tokens: which calls need which key. A call that no list here names is private."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import grpc

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.health.verdicts import SCHEDULER_SERVICE
from smg_grpc_servicer.rpc.health_service import Context
from smg_grpc_servicer.rpc.server import CountCall
from smg_grpc_servicer.settings import Settings

# open: anyone. public: the --api-key, if there is one. control: the --admin-api-key if there is
# one, and otherwise as public. private: the --admin-api-key, without which nobody gets in.
Access = Literal["open", "public", "control", "private"]

_SERVICES: dict[str, Access] = {
    "grpc.health.v1.Health": "open",
    "grpc.reflection.v1alpha.ServerReflection": "public",
}
_METHODS: dict[tuple[str, Access], tuple[str, ...]] = {
    (SCHEDULER_SERVICE, "open"): ("HealthCheck",),
    (SCHEDULER_SERVICE, "public"): (
        *("Generate", "Embed", "Abort", "GetModelInfo", "GetServerInfo", "GetLoads"),
        *("GetTokenizer", "SubscribeKvEvents", "ListLoadedLoRAAdapters"),
    ),
    # The router makes this call, and sends no key.
    (SCHEDULER_SERVICE, "control"): ("FlushCache",),
    ("smg.servicer.v1.Streams", "public"): ("Resume", "WatchReplica"),
    ("smg.servicer.v1.Status", "public"): (
        *("GetStatus", "WatchStatus", "GetWarmupStatus", "GetShmNamespace", "GetHistory"),
    ),
}
_PATHS = {
    f"/{service}/{method}": access
    for (service, access), methods in _METHODS.items()
    for method in methods
}


def access_to(path: str) -> Access:
    return _PATHS.get(path) or _SERVICES.get(path[1:].partition("/")[0], "private")


def authorize(
    settings: Settings, authorization: str, *, is_control: bool, is_private: bool
) -> None:
    scheme, _, token = authorization.partition(" ")

    def presents(key: str | None) -> bool:
        if key is None or scheme.lower() != "bearer":
            return False
        return hmac.compare_digest(token.strip().encode(), key.encode())

    if (is_control or is_private) and settings.admin_api_key:
        if presents(settings.admin_api_key):
            return
        message = "this call needs the --admin-api-key as a bearer token"
        raise RequestError(
            "PERMISSION_DENIED" if presents(settings.api_key) else "UNAUTHENTICATED", message
        )
    if is_private and settings.open_admin == "off":
        raise _closed()
    if settings.api_key and not (presents(settings.api_key) or presents(settings.admin_api_key)):
        raise RequestError("UNAUTHENTICATED", "this call needs the --api-key as a bearer token")


def guards(settings: Settings, count: CountCall, *, opens_public: bool = False) -> dict[str, Any]:
    """Arguments of `build_server`. Without keys there is no interceptor, for each call's sake."""
    if settings.api_key or settings.admin_api_key:
        return {"interceptors": [KeyCheck(settings, count, opens_public=opens_public)]}
    is_closed = settings.open_admin == "off"
    return {
        "stand_in": lambda path: is_closed and access_to(path) == "private" and _refusal(_closed())
    }


class KeyCheck(grpc.aio.ServerInterceptor):
    def __init__(self, settings: Settings, count: CountCall, *, opens_public: bool) -> None:
        self._settings = settings
        self._count = count
        self._open = ("open", "public") if opens_public else ("open",)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        path = handler_call_details.method
        handler, access = await continuation(handler_call_details), access_to(path)
        if handler is None or access in self._open:
            return handler
        service, _, method = path[1:].partition("/")
        authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
        try:
            authorize(
                self._settings,
                str(authorization),
                is_control=access == "control",
                is_private=access == "private",
            )
        except RequestError as error:
            if service == SCHEDULER_SERVICE or method == "Resume":
                self._count(method, error.code, False)
            return _refusal(error)
        return handler


def _closed() -> RequestError:
    return RequestError(
        "PERMISSION_DENIED",
        "admin calls are closed: start the server with --admin-api-key or --open-admin on, "
        "or run the command on its machine",
    )


def _refusal(error: RequestError) -> Any:
    async def refuse(requests: object, context: Context) -> None:
        await context.abort(grpc.StatusCode[error.code], error.message)

    # A streaming handler starts without waiting for the request's body.
    return grpc.stream_stream_rpc_method_handler(refuse)
