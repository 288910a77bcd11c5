"""Makes a weight update's reply speak for every process that holds weights.

In SGLang only a rank's first process replies, so a failure on another tensor-parallel rank or
pipeline stage passes for success. An exception in the update would end the scheduler.
"""

import importlib
import logging
from typing import Any

import zmq

from smg_grpc_servicer.errors import one_line
from smg_grpc_servicer.sglang.patches.patching import require, wrap
from smg_grpc_servicer.sglang.versions import Sglang

logger = logging.getLogger(__name__)

# Begins the message of a failure after which some weights may have changed.
DAMAGED = "damaged: "
# SGLang's words for a failure that began no load, or that it has undone.
_HARMLESS = ("Failed to get ", "Rolled back to original weights.")


def answer_for_all(sgl: Sglang, reply_address: str) -> None:
    @wrap(sgl.SchedulerWeightUpdaterManager, "update_weights_from_disk")
    def together(update: Any, updater: Any, request: Any) -> Any:
        scheduler = require(updater, "scheduler")
        outcomes = [_attempt(update, updater, request)]
        # Not the whole tensor-parallel group: under DP attention its ranks need not be in step.
        for group in (scheduler.attn_tp_cpu_group, scheduler.attn_cp_cpu_group):
            outcomes = _gather(outcomes, group)
        failures = [message for success, message in outcomes if not success]
        message = failures[0] if failures else ""
        if 0 < len(failures) < len(outcomes) or any(each.startswith(DAMAGED) for each in failures):
            message = DAMAGED + message.removeprefix(DAMAGED)
        reply = sgl.io_struct.UpdateWeightFromDiskReqOutput(
            success=not failures, message=message, http_worker_ipc=request.http_worker_ipc
        )
        parallel = sgl.get_parallel()
        if parallel.pp_rank and not (parallel.attn_tp_rank or parallel.attn_cp_rank):
            socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
            with socket:
                socket.connect(reply_address)
                sgl.sock_send(socket, reply)
        return reply


def _attempt(update: Any, updater: Any, request: Any) -> tuple[bool, str]:
    try:
        reply = update(updater, request)
    except Exception as error:
        logger.exception("the weight update failed")
        return False, DAMAGED + one_line(error)
    # With a draft model, the target may have loaded before the draft failed.
    is_harmless = updater.draft_worker is None and any(each in reply.message for each in _HARMLESS)
    return reply.success, ("" if reply.success or is_harmless else DAMAGED) + reply.message


def _gather(mine: list[tuple[bool, str]], group: Any) -> list[tuple[bool, str]]:
    distributed = importlib.import_module("torch.distributed")
    lists = [mine] * distributed.get_world_size(group)
    if len(lists) > 1:
        distributed.all_gather_object(lists, mine, group=group)
    return [outcome for each in lists for outcome in each]
