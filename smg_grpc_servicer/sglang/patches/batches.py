"""Writes down which requests a scheduler has in hand, and where each is, for after its end."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from smg_grpc_servicer.ipc.batch_record import BatchRecord, Notes
from smg_grpc_servicer.sglang.patches.patching import require, wrap
from smg_grpc_servicer.sglang.seam import Sglang

_MOST_HELD_FOR_A_STOP = 256


def record_batches(
    sgl: Sglang, pipeline_stages: int, open_record: Callable[[], BatchRecord]
) -> None:
    # A step's result is read, and its error raised, while later steps have been launched.
    in_flight: deque[list[Any]] = deque(maxlen=pipeline_stages + 1)
    requests = (sgl.TokenizedGenerateReqInput, sgl.TokenizedEmbeddingReqInput)
    record: BatchRecord | None = None

    def note(scheduler: Any, running: Iterable[Any] = (), arrivals: Iterable[str] = ()) -> None:
        if record is not None:
            compiling = scheduler.grammar_manager.grammar_queue
            notes = _notes(itertools.chain(*in_flight, running, compiling))
            record.write(notes | dict.fromkeys(arrivals, (0, [])) if arrivals else notes)

    # A rank's other processes have the same requests, and do not know what has been sent.
    @wrap(sgl.Scheduler, "run_event_loop")
    def with_a_record(run: Any, scheduler: Any) -> Any:
        nonlocal record
        parallel = sgl.get_parallel()
        require(scheduler.grammar_manager, "grammar_queue")
        if not (parallel.pp_rank or parallel.attn_tp_rank or parallel.attn_cp_rank):
            record = open_record()
        return run(scheduler)

    @wrap(sgl.Scheduler, "process_input_requests")
    def with_arrivals(process: Any, scheduler: Any, messages: list[Any]) -> Any:
        if arrivals := [each.rid for each in messages if isinstance(each, requests)]:
            running = [req for req in scheduler.running_batch.reqs if not req.finished()]
            note(scheduler, running, arrivals)
        return process(scheduler, messages)

    @wrap(sgl.Scheduler, "run_batch")
    def with_batch(run: Any, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        in_flight.append(list(batch.reqs))
        note(scheduler)
        return run(scheduler, batch, *args, **kwargs)

    @wrap(sgl.Scheduler, "process_batch_result")
    def then_forget(process: Any, scheduler: Any, batch: Any, result: Any) -> None:
        process(scheduler, batch, result)
        if in_flight:
            in_flight.popleft()

    @wrap(sgl.Scheduler, "on_idle")
    def with_nothing(rest: Any, scheduler: Any) -> Any:
        in_flight.clear()
        note(scheduler)
        return rest(scheduler)

    # Output that keeps looking like the start of a stop string would all be noted at each step.
    @wrap(sgl.Req, "check_match_stop_str_prefix")
    def up_to_a_length(holds_back: Any, req: Any) -> Any:
        return (
            holds_back(req) and len(req.output_ids) < req.send_token_offset + _MOST_HELD_FOR_A_STOP
        )


def _notes(reqs: Iterable[Any]) -> Notes:
    return {
        req.rid: (req.send_token_offset, list(req.output_ids[req.send_token_offset :]))
        for req in set(reqs)
    }
