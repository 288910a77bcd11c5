"""The answers of GetModelInfo, GetServerInfo and GetLoads, all from memory."""

import time
from datetime import UTC, datetime
from statistics import fmean

from google.protobuf.json_format import ParseDict
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import invalid
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.reports import Bulletin
from smg_grpc_servicer.limits.checks import check_range
from smg_grpc_servicer.shm.names import shm_namespace_id

# What a request calls each section, and its field.
_SECTIONS = {
    "memory": "memory",
    "spec": "speculative",
    "lora": "lora",
    "disagg": "disaggregation",
    "queues": "queues",
}


def model_info(facts: EngineFacts) -> pb.GetModelInfoResponse:
    return pb.GetModelInfoResponse(
        is_generation=facts.is_generation,
        max_context_length=facts.context_length,
        vocab_size=facts.vocab_size,
        supports_vision=facts.vision is not None,
        max_req_input_len=facts.max_input_tokens,
        **facts.model_info,
    )


def server_info(facts: EngineFacts, bulletin: Bulletin) -> pb.GetServerInfoResponse:
    response = pb.GetServerInfoResponse(
        active_requests=bulletin.in_flight,
        uptime_seconds=time.monotonic() - bulletin.started_at,
        sglang_version=facts.sglang_version,
        server_type="grpc",
        max_total_num_tokens=min(facts.max_total_tokens, 2**31 - 1),
    )
    if bulletin.signal_at is not None:
        response.last_receive_timestamp = _wall_time(bulletin.signal_at).timestamp()
    response.start_time.FromDatetime(_wall_time(bulletin.started_at))
    response.server_args.update(facts.server_args | bulletin.model_info)
    response.scheduler_info.update(
        {
            "status": "ready",
            "max_total_num_tokens": facts.max_total_tokens,
            "max_req_input_len": facts.max_input_tokens,
            "shm_namespace_id": shm_namespace_id(),
        }
    )
    return response


def loads(
    request: pb.GetLoadsRequest, facts: EngineFacts, bulletin: Bulletin, max_age: float
) -> pb.GetLoadsResponse:
    """A rank with no sample younger than `max_age` is left out."""
    wanted = set(request.include) or {"all"}
    if not wanted <= {"core", "all", *_SECTIONS}:
        raise invalid(f"include takes only core, all, {', '.join(_SECTIONS)}")
    if request.HasField("dp_rank"):
        check_range("dp_rank", request.dp_rank, 0, facts.dp_size - 1)
    now = time.monotonic()
    fresh = [
        (load, seen_at)
        for load, seen_at in bulletin.loads
        if now - seen_at < max_age
        and (not request.HasField("dp_rank") or load.dp_rank == request.dp_rank)
    ]
    response = pb.GetLoadsResponse(
        timestamp=_wall_time(min((seen_at for _, seen_at in fresh), default=now)).isoformat(),
        version=facts.sglang_version,
        dp_rank_count=facts.dp_size,
    )
    for load, _ in fresh:
        entry = response.loads.add(dp_rank=load.dp_rank)
        # SGLang's sections have more fields than the router's.
        ParseDict(load.report, entry, ignore_unknown_fields=True)
        entry.num_total_reqs = entry.num_running_reqs + entry.num_waiting_reqs
        for name, field in _SECTIONS.items():
            if not wanted & {"all", name}:
                entry.ClearField(field)
    if ranks := response.loads:
        response.aggregate.CopyFrom(
            pb.AggregateMetrics(
                total_running_reqs=sum(rank.num_running_reqs for rank in ranks),
                total_waiting_reqs=sum(rank.num_waiting_reqs for rank in ranks),
                total_reqs=sum(rank.num_total_reqs for rank in ranks),
                avg_token_usage=fmean(rank.token_usage for rank in ranks),
                avg_throughput=fmean(rank.gen_throughput for rank in ranks),
                avg_utilization=fmean(rank.utilization for rank in ranks),
            )
        )
    return response


def _wall_time(monotonic: float) -> datetime:
    return datetime.fromtimestamp(time.time() - (time.monotonic() - monotonic), UTC)
