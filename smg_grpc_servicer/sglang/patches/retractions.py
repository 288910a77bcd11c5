"""A retracted request goes back into the queue as it was: admitted, or else aborted."""

from typing import Any

from smg_grpc_servicer.sglang.patches.patching import require, wrap
from smg_grpc_servicer.sglang.seam import Sglang


def keep_retracted_requests(sgl: Sglang) -> None:
    # A pause retracts a whole batch at once, and its clients have had tokens.
    # A request that is new here only looks retracted: see `continuations`.
    @wrap(sgl.Scheduler, "_abort_on_queued_limit")
    def unless_retracted(abort: Any, scheduler: Any, req: Any) -> Any:
        is_new = not req.is_retracted or getattr(req, "smg_is_new", False)
        return is_new and abort(scheduler, req)

    # An abort only marks a running request for its next step, and a retraction forgets the mark.
    @wrap(sgl.Scheduler, "pause_generation")
    def without_the_aborted(pause: Any, scheduler: Any, order: Any) -> None:
        chunked = require(scheduler, "_pending_chunked_abort_req")
        pause(scheduler, order)
        for req in list(scheduler.waiting_queue):
            if req is chunked or (req.is_retracted and _is_plain_abort(sgl, req.to_finish)):
                scheduler.abort_request(sgl.AbortReq(rid=req.rid))


def _is_plain_abort(sgl: Sglang, reason: Any) -> bool:
    """A request that is failing keeps its own cause."""
    return isinstance(reason, sgl.FINISH_ABORT) and not reason.status_code
