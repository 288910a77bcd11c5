"""The load records of one KV-event stream. While they flow, the router does not poll GetLoads."""

import itertools
from collections.abc import Iterator
from typing import Any

from google.protobuf.json_format import ParseDict
from smg_grpc_proto.generated import common_pb2 as pb

from smg_grpc_servicer.health.evidence import Load
from smg_grpc_servicer.ipc.reports import Bulletin

# The router drops a worker after 15 s without a record, and judges the engine's silence at 3 s.
_HEARTBEAT = 1.0
# Each field of the record that routing reads, and its name in a load sample.
_CORE = {
    "running_requests": "num_running_reqs",
    "waiting_requests": "num_waiting_reqs",
    "waiting_uncached_tokens": "num_waiting_uncached_tokens",
    "token_usage": "token_usage",
    # SGLang's usage leaves out what the prefix cache would give up.
    "active_token_usage": "token_usage",
    "gen_throughput": "gen_throughput",
    "max_running_requests": "max_running_requests",
}
_MOST = 2**32 - 1


class LoadRecords:
    def __init__(self, *, before_first_batch: bool) -> None:
        self._before_first_batch = before_first_batch
        self._samples = itertools.count(1)
        self._last_sequences: dict[int, int] = {}
        # Each rank's last record, and when it last had one with all the telemetry.
        self._sent: dict[int, dict[str, Any]] = {}
        self._beat_at: dict[int, float] = {}

    def attach(self, batch: pb.KvEventBatch, bulletin: Bulletin, now: float) -> None:
        self._last_sequences[batch.dp_rank] = batch.sequence_number
        for load, seen_at in bulletin.loads:
            if load.dp_rank == batch.dp_rank:
                self._fill(batch.load, load, now - seen_at, bulletin)
                if load.dp_rank not in self._beat_at:
                    self._add_telemetry(batch.load, load, now)

    def due(self, bulletin: Bulletin, now: float) -> Iterator[pb.KvEventBatch]:
        """A batch without events for each rank whose load has changed, or that owes a heartbeat."""
        for load, seen_at in bulletin.loads:
            rank = load.dp_rank
            if rank not in self._last_sequences and not self._before_first_batch:
                continue
            if _core(load) == self._sent.get(rank) and now - self._beat_at[rank] < _HEARTBEAT:
                continue
            batch = pb.KvEventBatch(sequence_number=self._last_sequences.get(rank), dp_rank=rank)
            batch.load.load_only = True
            self._fill(batch.load, load, now - seen_at, bulletin)
            self._add_telemetry(batch.load, load, now)
            yield batch

    def _fill(self, record: pb.EngineLoad, load: Load, age: float, bulletin: Bulletin) -> None:
        core = self._sent[load.dp_rank] = _core(load)
        record.MergeFrom(pb.EngineLoad(sample=next(self._samples), **core))
        record.age_ms = min(int(age * 1000), _MOST)
        record.prefill_pending_tokens = min(bulletin.prefill_pending_tokens, _MOST)
        # A scheduler's sample follows every slow step, so its age is the engine's silence.
        record.engine_reports_steps = True
        if bulletin.has_streams:
            record.engine_silence_ms = record.age_ms

    def _add_telemetry(self, record: pb.EngineLoad, load: Load, now: float) -> None:
        self._beat_at[load.dp_rank] = now
        ParseDict(load.report, record, ignore_unknown_fields=True)


def _core(load: Load) -> dict[str, Any]:
    return {field: load.report[name] for field, name in _CORE.items() if name in load.report}
