"""One replica as a carrier sees it: its connection, and the newest that it has said of itself."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from smg_grpc_servicer.proto.streams_pb2 import ReplicaState
from smg_grpc_servicer.relay.messages import Condition, RelaySettings, Route

logger = logging.getLogger(__name__)

Metadata = Sequence[tuple[str, str | bytes]]

_WATCH = "/smg.servicer.v1.Streams/WatchReplica"
_WATCH_AGAIN_AFTER = 0.1
_ASK_AN_UNWATCHED_ONE_EVERY = 2.0
_CANNOT_BE_WATCHED = (
    *(grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.UNAUTHENTICATED),
    grpc.StatusCode.PERMISSION_DENIED,
)
_OPTIONS = (
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # So that gRPC holds at most 64 KiB for a slow reader, and does not grow that to megabytes.
    ("grpc.http2.bdp_probe", 0),
    # A lost node closes no socket. These end the calls that could not leave it.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class Replica:
    def __init__(self, route: Route, settings: RelaySettings) -> None:
        self.address = route.address
        self._freeze_timeout = settings.freeze_timeout
        self._key = (("authorization", f"Bearer {settings.api_key}"),) if settings.api_key else ()
        if settings.tls is None:
            self.channel = grpc.aio.insecure_channel(route.address, _OPTIONS)
        else:
            options = (*_OPTIONS, ("grpc.ssl_target_name_override", route.name))
            credentials = grpc.ssl_channel_credentials(*settings.tls)
            self.channel = grpc.aio.secure_channel(route.address, credentials, options)
        self.condition: Condition = "starting"
        # In gRPC's words, why it was last unreachable.
        self.trouble = ""
        self.state = ReplicaState()
        # While it loads again, those that it had.
        self.weights_ids: dict[str, str] = {}
        # The requests that have been moved here since it told its load.
        self.arrivals = 0
        self._silence = 0.0

    @property
    def is_down(self) -> bool:
        return self.condition in ("unreachable", "frozen")

    @property
    def load(self) -> int:
        return self.state.requests_in_flight + self.arrivals

    def call(self, method: str, request: bytes, metadata: Metadata, timeout: float | None) -> Any:
        """Any method with one request. On the wire, one response is a stream of one."""
        # gRPC holds what it is given until the call ends, and a request can have large images.
        start: Any = self.channel.unary_stream(method, request_serializer=list.pop)
        return start([request], metadata=metadata, timeout=timeout)

    def doubt(self) -> None:
        """A call has failed, of which its state may not tell yet. Its next one settles that."""
        if self.condition == "ready":
            self.condition = "unready"

    def tick(self, seconds: float) -> None:
        """Ticks, and not the clock: a relay that was held up has not been listening."""
        self._silence += seconds
        if self._silence > self._freeze_timeout and self.condition != "unwatched":
            self.condition = "frozen"

    async def watch(self, on_state: Callable[[ReplicaState], None]) -> None:
        while True:
            call = self.call(_WATCH, b"", self._key, None)
            try:
                async for encoded in call:
                    self._note(ReplicaState.FromString(encoded))
                    on_state(self.state)
            except grpc.aio.AioRpcError as error:
                await self._wait_after(error)
            finally:
                call.cancel()

    def _note(self, state: ReplicaState) -> None:
        self.state, self.arrivals, self._silence = state, 0, 0.0
        self.condition = "ready" if state.is_ready else "unready"
        if state.has_started:
            self.weights_ids = dict(state.weights_ids)
        else:
            self.condition = "starting"

    async def _wait_after(self, error: grpc.aio.AioRpcError) -> None:
        self.state, self._silence = ReplicaState(), 0.0
        if error.code() not in _CANNOT_BE_WATCHED:
            self.condition, self.trouble = "unreachable", error.details() or ""
            await asyncio.sleep(_WATCH_AGAIN_AFTER)
            return
        if self.condition != "unwatched":
            logger.warning(
                "streams cannot move to or from %s, which is too old or needs --api-key: %s",
                *(self.address, error.code().name),
            )
        self.condition, self.weights_ids = "unwatched", {}
        await asyncio.sleep(_ASK_AN_UNWATCHED_ONE_EVERY)
