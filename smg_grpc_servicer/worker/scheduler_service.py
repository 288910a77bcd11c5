"""sglang.grpc.scheduler.SglangScheduler: the router's contract."""

import asyncio
from collections.abc import Callable

import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.control.catalog import BY_OPERATION
from smg_grpc_servicer.control.service import Perform
from smg_grpc_servicer.errors import RequestError, invalid
from smg_grpc_servicer.ipc import calls
from smg_grpc_servicer.ipc.manager_client import ManagerClient
from smg_grpc_servicer.ipc.reports import AbortInWorkers, Bulletin
from smg_grpc_servicer.kv.subscription import Subscriptions
from smg_grpc_servicer.limits import message_size
from smg_grpc_servicer.limits.checks import check_range
from smg_grpc_servicer.recovery.moving import blameless
from smg_grpc_servicer.rpc.board import Board
from smg_grpc_servicer.rpc.health_service import Context, router_health
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.worker import info
from smg_grpc_servicer.worker.corks import Corks
from smg_grpc_servicer.worker.requests.inference import Inference
from smg_grpc_servicer.worker.requests.visits import Visit, Visits
from smg_grpc_servicer.worker.tokenizer_bundle import archive_chunks, build_archive

_LONGEST_FLUSH_WAIT = 3600
# A request manager that has not answered by then is frozen.
_MANAGERS_PATIENCE = calls.Abort.patience + 0.25


class SchedulerService:
    DESCRIPTOR = pb.DESCRIPTOR.services_by_name["SglangScheduler"]

    # Set by the worker: the first before the port opens, the second once the model has loaded.
    bulletin: Bulletin
    inference: Inference | None = None

    def __init__(
        self,
        settings: Settings,
        board: Board,
        manager: ManagerClient,
        corks: Corks,
        visits: Visits,
        tell_supervisor: Callable[[AbortInWorkers], None],
        perform: Perform,
    ) -> None:
        self._perform = perform
        self._tell_supervisor = tell_supervisor
        self.visits = visits
        self._corks = corks
        self._settings = settings
        self._board = board
        self._manager = manager
        self._kv_events = Subscriptions(manager, lambda: self.bulletin)

    def parsed_bytes(self) -> int:
        return message_size.parsed_bytes(self.inference.facts if self.inference else None)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        with (
            Visit(self.visits, "Generate", request.request_id, context) as visit,
            self._corks.stream_to(context.peer()),
        ):
            call = self.admit().generate(request, context.write, visit)
            del request
            await call

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        with Visit(self.visits, "Embed", request.request_id, context) as visit:
            call = self.admit().embed(request, visit)
            del request
            return await call

    async def HealthCheck(self, request: object, context: Context) -> pb.HealthCheckResponse:
        return router_health(self._board)

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        if not request.request_id:
            raise invalid("request_id is empty, and must be the id of the request to abort")
        self._loaded()
        result = calls.Result(message="aborted in the workers, with the tokens that they have")
        try:
            async with asyncio.timeout(_MANAGERS_PATIENCE):
                result = await self._manager.call(calls.Abort(request.request_id))
            is_all = not self.bulletin.is_recovering
        except (RequestError, TimeoutError):
            is_all = False
        if not is_all:
            self._tell_supervisor(AbortInWorkers(request.request_id))
        return pb.AbortResponse(success=result.success, message=result.message)

    async def GetModelInfo(self, request: object, context: Context) -> pb.GetModelInfoResponse:
        model = info.model_info(self._loaded().facts)
        model.MergeFrom(pb.GetModelInfoResponse(**self.bulletin.model_info))
        return model

    async def GetServerInfo(self, request: object, context: Context) -> pb.GetServerInfoResponse:
        return info.server_info(self._loaded().facts, self.bulletin)

    async def GetLoads(self, request: pb.GetLoadsRequest, context: Context) -> pb.GetLoadsResponse:
        max_age = self._settings.stall_timeout
        return info.loads(request, self._loaded().facts, self.bulletin, max_age)

    async def FlushCache(
        self, request: common.FlushCacheRequest, context: Context
    ) -> common.FlushCacheResponse:
        check_range("timeout_s", request.timeout_s, 0, _LONGEST_FLUSH_WAIT)
        result = await self._manager.call(calls.FlushCache(request.timeout_s))
        return common.FlushCacheResponse(success=result.success, message=result.message)

    async def StartProfile(
        self, request: common.StartProfileRequest, context: Context
    ) -> common.ProfileResponse:
        result = await self._as_admin(calls.StartProfile, request)
        return common.ProfileResponse(success=result.success, message=result.message)

    async def StopProfile(self, request: object, context: Context) -> common.ProfileResponse:
        result = await self._perform(calls.StopProfile())
        return common.ProfileResponse(success=result.success, message=result.message)

    async def GetTokenizer(self, request: object, context: Context) -> None:
        archive = await asyncio.to_thread(build_archive, self._loaded().facts.tokenizer_dir)
        for chunk in archive_chunks(archive):
            await context.write(chunk.SerializeToString())

    async def SubscribeKvEvents(
        self, request: common.SubscribeKvEventsRequest, context: Context
    ) -> None:
        await self._kv_events.stream(request, context)

    async def LoadLoRAAdapter(
        self, request: pb.LoadLoRAAdapterRequest, context: Context
    ) -> pb.LoadLoRAAdapterResponse:
        check_range("the length of lora_id", len(request.lora_id), 1, 4096)
        result = await self._as_admin(calls.LoadAdapter, request)
        ids = [each.lora_id for each in result.adapters]
        return pb.LoadLoRAAdapterResponse(
            success=result.success, message=result.message, loaded_lora_ids=ids
        )

    async def UnloadLoRAAdapter(
        self, request: pb.UnloadLoRAAdapterRequest, context: Context
    ) -> pb.UnloadLoRAAdapterResponse:
        result = await self._as_admin(calls.UnloadAdapter, request)
        ids = [each.lora_id for each in result.adapters]
        return pb.UnloadLoRAAdapterResponse(
            success=result.success, message=result.message, loaded_lora_ids=ids
        )

    async def ListLoadedLoRAAdapters(
        self, request: object, context: Context
    ) -> pb.ListLoadedLoRAAdaptersResponse:
        result = await self._manager.call(calls.ListAdapters())
        adapters = [msgspec.structs.asdict(each) for each in result.adapters]
        return pb.ListLoadedLoRAAdaptersResponse(loaded_adapters=adapters)

    def admit(self) -> Inference:
        """Raises RequestError while new requests are refused."""
        if self.bulletin.refusal:
            raise blameless("refused", self.bulletin.refusal)
        return self._loaded()

    def _loaded(self) -> Inference:
        if self.inference is None:
            raise blameless("refused", "the model is loading")
        return self.inference

    async def _as_admin(self, kind: type[calls.AdminOperation], request: Message) -> calls.Result:
        given = MessageToDict(request, preserving_proto_field_name=True)
        # A newer proto may have more.
        known = {name: given.get(name) for name in kind.__struct_fields__}
        return await self._perform(BY_OPERATION[kind].parse(known))
