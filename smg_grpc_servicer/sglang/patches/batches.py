"""Writes down which requests a scheduler has in hand, to tell the suspects after its end."""

from collections import deque
from typing import Any

from smg_grpc_servicer.ipc.batch_record import BatchRecord
from smg_grpc_servicer.sglang.patches.patching import wrap
from smg_grpc_servicer.sglang.seam import Sglang


def record_batches(sgl: Sglang, record: BatchRecord, pipeline_stages: int) -> None:
    # A step's result is read, and its error raised, while later steps have been launched.
    recent: deque[list[str]] = deque(maxlen=pipeline_stages + 1)
    requests = (sgl.TokenizedGenerateReqInput, sgl.TokenizedEmbeddingReqInput)

    @wrap(sgl.Scheduler, "process_input_requests")
    def with_arrivals(process: Any, scheduler: Any, messages: list[Any]) -> Any:
        if arrivals := [each.rid for each in messages if isinstance(each, requests)]:
            record.write([*recent, arrivals])
        return process(scheduler, messages)

    @wrap(sgl.Scheduler, "run_batch")
    def with_batch(run: Any, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        recent.append([req.rid for req in batch.reqs])
        record.write(list(recent))
        return run(scheduler, batch, *args, **kwargs)

    @wrap(sgl.Scheduler, "on_idle")
    def with_nothing(rest: Any, scheduler: Any) -> Any:
        recent.clear()
        record.write([])
        return rest(scheduler)
