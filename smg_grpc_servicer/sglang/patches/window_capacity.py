"""Has a scheduler report the pool of its sliding layers as its size, if a prompt must fit that.

Such layers usually free what their window has passed, so their pool can be the smaller one. Where
they cannot, SGLang keeps a longer prompt at the head of its queue for good.
"""

from typing import Any

from smg_grpc_servicer.sglang.patches.patching import require, wrap
from smg_grpc_servicer.sglang.seam import Sglang


def report_the_window_pool(sgl: Sglang, args: Any) -> None:
    @wrap(sgl.Scheduler, "get_init_info")
    def lowered(describe: Any, scheduler: Any) -> Any:
        info, pool = describe(scheduler), window_pool_of(scheduler)
        if pool and _holds_a_whole_prompt(scheduler, args, pool):
            for key in ("max_total_num_tokens", "max_req_input_len"):
                info[key] = min(info[key], pool)
        return info


def window_pool_of(scheduler: Any) -> int | None:
    """In tokens. None if all layers share one pool."""
    has_one = require(scheduler, "is_hybrid_swa")
    return require(scheduler, "swa_tokens_per_layer") if has_one else None


def _holds_a_whole_prompt(scheduler: Any, args: Any, pool: int) -> bool:
    if args.disaggregation_mode == "decode":
        return not require(scheduler.disagg_decode_prealloc_queue, "_uses_swa_reservation")()
    chunk = require(scheduler, "chunked_prefill_size")
    # Without the prefix cache, nothing is freed until a third chunk has found room.
    return not chunk or bool(args.disable_radix_cache and pool <= 2 * chunk)
