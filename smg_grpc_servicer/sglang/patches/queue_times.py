"""Sends each request's time in the queue with its output, and none of its other timings.

SGLang 1.0 sends timings only under --enable-metrics, and never for an embedding. 0.5.x pickles
all of them for every request at every step.
"""

from typing import Any

import msgspec

from smg_grpc_servicer.sglang import versions
from smg_grpc_servicer.sglang.patches.patching import replace, require, wrap
from smg_grpc_servicer.sglang.seam import Sglang


def send_queue_times(sgl: Sglang) -> None:
    if "time_stats" not in sgl.BatchTokenIDOutput.__struct_fields__:
        _add_to_counts(require(sgl.output_streamer, "SchedulerOutputStreamer"))
    # The other encoding checks each field's type.
    elif sgl.envs.SGLANG_USE_PICKLE_IPC.get():
        replace(sgl.output_streamer, "wrap_as_pickle", _only_queue_times)


def _add_to_counts(streamer: Any) -> None:
    timings = versions.output_time_stats_class()

    @wrap(streamer, "build_request_stats")
    def with_queue_time(build: Any, streamer: Any, req: Any) -> Any:
        time_stats = timings(queue_time=req.time_stats.get_queueing_time())
        return msgspec.structs.replace(build(streamer, req), time_stats=time_stats)


def _only_queue_times(timings: object) -> list[float] | None:
    """SGLang also passes other things here, which we do not read."""
    return [each.queue_duration_s for each in timings] if isinstance(timings, list) else None
