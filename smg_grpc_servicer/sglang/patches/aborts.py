"""Handles a run of aborts in one pass over the scheduler's queues, and not in one pass each."""

import copy
import itertools
from typing import Any

from smg_grpc_servicer.sglang.patches.patching import wrap
from smg_grpc_servicer.sglang.seam import Sglang


class _Prefixes(tuple[str, ...]):
    """Stands in for an abort's id. SGLang matches with `rid.startswith`, which takes a tuple."""

    def startswith(self, prefix: str) -> bool:
        """SGLang asks this of every message's id, to find probes."""
        return False


def merge_aborts(sgl: Sglang) -> None:
    def is_plain_abort(message: Any) -> bool:
        return type(message) is sgl.AbortReq and not (
            message.abort_all or message.abort_message or message.finished_reason
        )

    @wrap(sgl.Scheduler, "process_input_requests")
    def merged(process: Any, scheduler: Any, messages: list[Any]) -> Any:
        if len(messages) < 2:
            return process(scheduler, messages)
        fewer = []
        for are_aborts, group in itertools.groupby(messages, is_plain_abort):
            run = list(group)
            if are_aborts and len(run) > 1:
                # On a copy, since a pipeline stage passes the originals on.
                together = copy.copy(run[0])
                together.rid = _Prefixes(abort.rid for abort in run)
                run = [together]
            fewer += run
        return process(scheduler, fewer)
