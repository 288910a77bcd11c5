"""What runs in each scheduler's process around SGLang's own entry point."""

import os
import tempfile
import threading
from dataclasses import dataclass
from typing import Any

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.reports import EngineFailure, EngineProcess
from smg_grpc_servicer.ipc.work import MAX_CONSTRAINT_CHARACTERS
from smg_grpc_servicer.manager.notify import notify, open_record
from smg_grpc_servicer.sglang.patches.aborts import merge_aborts
from smg_grpc_servicer.sglang.patches.adapter_trial import try_adapters_at_load
from smg_grpc_servicer.sglang.patches.batches import record_batches
from smg_grpc_servicer.sglang.patches.continuations import accept_continuations
from smg_grpc_servicer.sglang.patches.crashes import CrashReporter
from smg_grpc_servicer.sglang.patches.embeddings import follow_declared_modules
from smg_grpc_servicer.sglang.patches.hidden_states import keep_every_chunks_states
from smg_grpc_servicer.sglang.patches.inner_sockets import keep_inner_sockets_local
from smg_grpc_servicer.sglang.patches.json_logs import follow_log_format
from smg_grpc_servicer.sglang.patches.lean_outputs import send_only_what_we_read
from smg_grpc_servicer.sglang.patches.load_samples import publish_evidence
from smg_grpc_servicer.sglang.patches.own_requests import hide_own_requests
from smg_grpc_servicer.sglang.patches.patching import replace
from smg_grpc_servicer.sglang.patches.profiles import survive_unwritable_profiles
from smg_grpc_servicer.sglang.patches.queue_times import send_queue_times
from smg_grpc_servicer.sglang.patches.retractions import keep_retracted_requests
from smg_grpc_servicer.sglang.patches.sampling_guard import guard_sampling
from smg_grpc_servicer.sglang.patches.slow_masks import bound_mask_time
from smg_grpc_servicer.sglang.patches.special_tokens import tell_special_tokens
from smg_grpc_servicer.sglang.patches.speculation import guard_speculation
from smg_grpc_servicer.sglang.patches.trials import admit_trials_alone
from smg_grpc_servicer.sglang.patches.unpinned_adapters import leave_adapters_unpinned
from smg_grpc_servicer.sglang.patches.vision_models import mend_vision_model
from smg_grpc_servicer.sglang.patches.weight_updates import guard_updates
from smg_grpc_servicer.sglang.patches.window_capacity import report_the_window_pool
from smg_grpc_servicer.sglang.seam import Sglang
from smg_grpc_servicer.sglang.versions import import_sglang
from smg_grpc_servicer.standby.importing import resume_collections

# xgrammar compiles on SGLang's threads, and can recurse once for each character of a pattern. An
# overflow kills the scheduler, and SGLang's own 64 MiB is barely enough, if the ulimit allows it.
_THREAD_STACK_BYTES = 1024 * MAX_CONSTRAINT_CHARACTERS


@dataclass
class SchedulerMain:
    """SGLang pickles this to each scheduler, also through its data-parallel controller."""

    instance: Instance
    temp_dir: str

    def __call__(
        self,
        server_args: Any,
        port_args: Any,
        gpu_id: int,
        tp_rank: int,
        pp_rank: int,
        dp_rank: int | None,
        *rest: Any,
    ) -> None:
        name = f"scheduler dp{dp_rank or 0} tp{tp_rank} pp{pp_rank}"
        notify(self.instance, EngineProcess("scheduler", name, os.getpid(), dp_rank or 0))
        # Compiler caches belong in the real temp directory, which outlives the server.
        os.environ["TMPDIR"] = tempfile.tempdir = self.temp_dir
        follow_log_format(self.instance.settings, name)
        sgl = import_sglang()
        try:
            args = sgl.resolving_view(server_args)
            patch_scheduler(sgl, self.instance, args, dp_rank or 0, port_args.tokenizer_ipc_name)
            mend_vision_model(sgl, server_args, self.instance.settings.patches)
        except FatalError as error:
            notify(self.instance, EngineFailure(str(error)))
            return
        resume_collections(in_a_hurry=True)
        threading.stack_size(_THREAD_STACK_BYTES)
        CrashReporter(self.instance, name).listen_to(
            sgl.Scheduler.__module__, sgl.WatchdogRaw.__module__
        )
        sgl.run_scheduler_process(server_args, port_args, gpu_id, tp_rank, pp_rank, dp_rank, *rest)


def patch_scheduler(
    sgl: Sglang, instance: Instance, args: Any, dp_rank: int, reply_address: str
) -> None:
    """Raises FatalError if SGLang lacks something that is patched."""
    # So that a sweep can tell whose segments SGLang's are.
    replace(sgl.stale_shm_cleanup, "_SGL_SHM_PREFIX", f"sgl_shm_{instance.id}")
    settings, is_on = instance.settings, instance.settings.patches
    if is_on["inner_sockets"]:
        keep_inner_sockets_local(args)
    if is_on["own_requests"]:
        hide_own_requests(sgl)
    publish_evidence(sgl, settings.tick)
    if is_on["slow_masks"]:
        bound_mask_time(sgl, speculates=bool(args.speculative_algorithm))
    if is_on["sampling_guard"]:
        guard_sampling(sgl, args)
    if is_on["speculation"] and args.speculative_algorithm:
        guard_speculation(sgl)
    if is_on["aborts"]:
        merge_aborts(sgl)
    if is_on["retractions"]:
        keep_retracted_requests(sgl)
    tell_special_tokens(sgl, instance.runtime_dir)
    if is_on["window_capacity"]:
        report_the_window_pool(sgl, args)
    if is_on["lean_outputs"]:
        send_only_what_we_read(sgl)
    if is_on["queue_times"]:
        send_queue_times(sgl)
    if is_on["hidden_states"]:
        keep_every_chunks_states(sgl)
    if is_on["embeddings"]:
        follow_declared_modules(sgl, args, mends_encoders=is_on["encoders"])
    if is_on["profiles"]:
        survive_unwritable_profiles(sgl)
    if is_on["weight_updates"]:
        guard_updates(sgl, args, reply_address)
    if is_on["trials"]:
        admit_trials_alone(sgl)
    if is_on["continuations"]:
        accept_continuations(sgl, bounds_grammar_time=is_on["slow_masks"])
    if is_on["batches"] and settings.restarts_allowed(args.nnodes):
        record_batches(sgl, args.pp_size, lambda: open_record(instance, dp_rank))
    if is_on["adapter_trial"] and args.enable_lora:
        try_adapters_at_load()
    if is_on["unpinned_adapters"]:
        leave_adapters_unpinned(args)
