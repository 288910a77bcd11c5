"""Keeps probes and warm-ups out of the prefix cache and the timings, and probes out of the log."""

from typing import Any

from smg_grpc_servicer.ipc.work import PROBE_PREFIX, WARMUP_PREFIX
from smg_grpc_servicer.sglang import versions
from smg_grpc_servicer.sglang.patches.patching import replace, wrap
from smg_grpc_servicer.sglang.patches.window_capacity import window_pool_of
from smg_grpc_servicer.sglang.seam import Sglang


def hide_own_requests(sgl: Sglang) -> None:
    chunks_need_the_cache = versions.chunks_need_the_cache()

    @wrap(sgl.Scheduler, "_add_request_to_queue")
    def enqueue_uncached(enqueue: Any, scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        if req.rid.startswith((PROBE_PREFIX, WARMUP_PREFIX)):
            # Any prompt of two tokens can be split, when it comes last in a batch.
            is_cached = chunks_need_the_cache and len(req.origin_input_ids) > 1
            is_cached |= _could_fill_the_window_pool(scheduler, req)
            replace(req, "skip_radix_cache_insert", not is_cached)
            if is_cached:
                # A key of its own, so that no later request is shortened by it.
                replace(req, "extra_key", req.rid)
            replace(req.time_stats, "enable_metrics", False)
        return enqueue(scheduler, req, *args, **kwargs)

    @wrap(sgl.SchedulerMetricsReporter, "report_prefill_stats")
    def report_unless_probe(report: Any, owner: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
        if not (batch and batch.reqs and all(r.rid.startswith(PROBE_PREFIX) for r in batch.reqs)):
            report(owner, batch, *args, **kwargs)


def _could_fill_the_window_pool(scheduler: Any, req: Any) -> bool:
    """Between a prompt's chunks, only the cache frees what a sliding window has left behind."""
    pool = window_pool_of(scheduler)
    return bool(pool and len(req.origin_input_ids) + len(req.output_ids) > pool // 2)
