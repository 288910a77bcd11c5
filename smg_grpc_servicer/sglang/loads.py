"""Reads the load samples that the schedulers publish in /dev/shm."""

import contextlib
import os
import time
from typing import Any

import msgspec

from smg_grpc_servicer.health.evidence import Load
from smg_grpc_servicer.sglang.patches.load_samples import ADDED_FIELDS
from smg_grpc_servicer.sglang.seam import Sglang

_CORE_FIELDS = (
    *("num_running_reqs", "num_waiting_reqs", "num_waiting_uncached_tokens", "num_used_tokens"),
    *("max_total_num_tokens", "max_running_requests", "token_usage", "gen_throughput"),
    *("cache_hit_rate", "utilization"),
)
_SECTIONS = ("memory", "speculative", "lora", "disaggregation", "queues")
_READ_ATTEMPTS = 5
_FIRST_SAMPLE_WAIT = 2.0


class LoadReader:
    def __init__(self, sgl: Sglang, port_args: Any, rank_count: int) -> None:
        self._sgl = sgl
        self._path = sgl.shm_path_for(port_args.instance_id)
        self._rank_count = rank_count
        self._fd: int | None = None
        # Under multi-node DP attention samples come over ZeroMQ, for the front end to file.
        callers = filter(sgl.zmq_reader_owner, ("TokenizerManager", "MultiTokenizerRouter"))
        caller = next(callers, None)
        self.relay: Any = sgl.create_load_snapshot_reader(port_args, caller) if caller else None

    def read(self) -> list[Load | None]:
        if self.relay is not None:
            self.relay.poll()
        if self._fd is None:
            with contextlib.suppress(FileNotFoundError):
                self._fd = os.open(self._path, os.O_RDONLY)
        return [self._read_rank(rank) for rank in range(self._rank_count)]

    def wait_for_first(self) -> Load | None:
        deadline = time.monotonic() + _FIRST_SAMPLE_WAIT
        while self._rank_count and time.monotonic() < deadline:
            if load := self.read()[0]:
                return load
            time.sleep(0.02)
        return None

    def _read_rank(self, rank: int) -> Load | None:
        # Without SGLang's lock: a frozen scheduler would hang us on it, and we a scheduler.
        # Two equal reads show that no write was under way.
        for _ in range(_READ_ATTEMPTS):
            payload = self._read_slot(rank)
            if payload and payload == self._read_slot(rank):
                with contextlib.suppress(msgspec.DecodeError):
                    snapshot = self._sgl.load_snapshot.snapshot_decoder.decode(payload)
                    return to_load(snapshot) if snapshot.timestamp else None
        return None

    def _read_slot(self, rank: int) -> bytes:
        if self._fd is None:
            return b""
        offset, length = self._sgl.slot_offset(rank), self._sgl.SLOT_LEN_STRUCT
        prefix = os.pread(self._fd, length.size, offset)
        if len(prefix) < length.size:
            return b""
        return os.pread(self._fd, length.unpack(prefix)[0], offset + length.size)


def to_load(snapshot: Any) -> Load:
    report = {name: getattr(snapshot, name) for name in _CORE_FIELDS}
    for name in _SECTIONS:
        if (section := getattr(snapshot, name)) is not None:
            report[name] = msgspec.structs.asdict(section)
    load = Load(
        dp_rank=snapshot.dp_rank,
        stamp=snapshot.timestamp,
        running=snapshot.num_running_reqs,
        queued=snapshot.num_waiting_reqs,
        queued_tokens=snapshot.num_waiting_uncached_tokens,
        used_tokens=snapshot.num_used_tokens,
        prefill_work=snapshot.total_prefill_uncached_tokens,
        decode_work=snapshot.decode_moments[0] if snapshot.decode_moments else 0.0,
        report=report,
        **{name: getattr(snapshot, name, default) for name, default in ADDED_FIELDS.items()},
    )
    if peer := snapshot.disaggregation:
        load.awaiting_peer = peer.prefill_bootstrap_queue_reqs + peer.decode_prealloc_queue_reqs
        load.transferring = peer.prefill_inflight_queue_reqs + peer.decode_transfer_queue_reqs
        load.queued_for_peer = load.awaiting_peer + peer.decode_transfer_queue_reqs
        load.queued = max(0, load.queued - load.queued_for_peer)
        report["disaggregation"]["prefill_prealloc_queue_reqs"] = peer.prefill_bootstrap_queue_reqs
    return load
