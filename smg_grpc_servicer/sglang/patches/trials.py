"""Lets a paused scheduler try new weights, while the requests that it has retracted stay put."""

import importlib
from typing import Any

from smg_grpc_servicer.manager.trial import TRIAL_PREFIX
from smg_grpc_servicer.sglang.patches.patching import wrap
from smg_grpc_servicer.sglang.seam import Sglang


def admit_trials_alone(sgl: Sglang) -> None:
    only_trials = False

    @wrap(sgl.Scheduler, "continue_generation")
    def note_for_whom(go_on: Any, scheduler: Any, request: Any) -> Any:
        nonlocal only_trials
        only_trials = request.http_worker_ipc == TRIAL_PREFIX
        return go_on(scheduler, request)

    @wrap(sgl.Scheduler, "get_new_batch_prefill")
    def admit(admit_any: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if not only_trials:
            return admit_any(scheduler, *args, **kwargs)
        # Only for this call, so that an abort still finds them.
        held = [req for req in scheduler.waiting_queue if not req.rid.startswith(TRIAL_PREFIX)]
        queue = scheduler.waiting_queue
        if isinstance(queue, list):  # 0.5.x
            scheduler.waiting_queue = [req for req in queue if req.rid.startswith(TRIAL_PREFIX)]
            plan = admit_any(scheduler, *args, **kwargs)
            scheduler.waiting_queue[:0] = held
            return plan
        move = importlib.import_module(type(queue).__module__).move
        move(held, type(queue)(queue.kind))
        plan = admit_any(scheduler, *args, **kwargs)
        move(held, queue, at=0)
        return plan
