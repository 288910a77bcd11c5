"""SGLang plug-ins that make a real scheduler misbehave, as the file in $FAULTS says."""

import gc
import json
import math
import os
import time
from pathlib import Path

FIXED_TOKEN = 7


def script():
    wanted = json.loads(Path(os.environ["FAULTS"]).read_text())
    is_spared = wanted.get("spares_offline_engines") and "SMG_ENGINE_RUN" not in os.environ
    return {} if is_spared else wanted


def replace_the_forward():
    import torch
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.model_executor.model_runner import ModelRunner, ModelRunnerOutput

    real_forward = ModelRunner._forward_raw

    def fixed_logits(runner, batch):
        """DP attention pads its batches, which the CPU's attention cannot take."""
        logits = torch.zeros(batch.batch_size, runner.model_config.vocab_size)
        logits[:, FIXED_TOKEN] = 20
        return ModelRunnerOutput(LogitsProcessorOutput(logits), can_run_graph=False)

    def forward(runner, batch, *args, **kwargs):
        while (wanted := script()).get("blocks"):
            time.sleep(0.01)
        if wanted.get("raises"):
            raise RuntimeError(wanted["raises"])
        if wanted.get("poison") in batch.input_ids.tolist():
            raise RuntimeError("poisoned")
        if batch.batch_size > wanted.get("most_requests", math.inf):
            raise RuntimeError("too many requests")
        if len(batch.input_ids) > wanted.get("most_tokens", math.inf):
            raise RuntimeError("too many tokens")
        if path := wanted.get("describes_gc_in"):
            Path(path).write_text(json.dumps([gc.get_freeze_count(), gc.get_threshold()[0]]))
        if path := wanted.get("counts_tokens_in"):
            with open(path, "a") as counts:
                print(len(batch.input_ids), file=counts)
        time.sleep(wanted.get("step_time", 0))
        if wanted.get("fixed_logits"):
            output = fixed_logits(runner, batch)
        else:
            output = real_forward(runner, batch, *args, **kwargs)
        if wanted.get("nan") and isinstance(output.logits_output, LogitsProcessorOutput):
            output.logits_output.next_token_logits.fill_(float("nan"))
        if (every := wanted.get("wrong_token_every")) and batch.forward_mode.is_decode():
            output.logits_output.next_token_logits[batch.seq_lens % every == 0, FIXED_TOKEN] += 100
        if "nan_in_verify" in wanted and batch.forward_mode.is_target_verify():
            # In the rows that follow one token, or in all.
            token = wanted["nan_in_verify"]
            rows = batch.input_ids >= 0 if token is None else batch.input_ids == token
            output.logits_output.next_token_logits[rows] = float("nan")
        return output

    ModelRunner._forward_raw = forward


def disturb_the_surroundings():
    """What no forward can cause: a queue that is not admitted, and a controller that raises."""
    from sglang.srt.managers.data_parallel_controller import DataParallelController
    from sglang.srt.managers.scheduler import Scheduler

    dispatch = DataParallelController.dispatching_with_trace
    admit = Scheduler._get_new_batch_prefill_raw

    def dispatch_or_raise(controller, *args, **kwargs):
        if cause := script().get("controller_raises"):
            raise RuntimeError(cause)
        return dispatch(controller, *args, **kwargs)

    def admit_or_not(scheduler, *, running_batch, **options):
        if scheduler.waiting_queue and script().get("admits_nothing"):
            return None, running_batch
        return admit(scheduler, running_batch=running_batch, **options)

    DataParallelController.dispatching_with_trace = dispatch_or_raise
    Scheduler._get_new_batch_prefill_raw = admit_or_not


def disturb_updates():
    """One that is late, one that fails, and one that SGLang refuses as under its weight cache."""
    from sglang.srt.model_executor.model_runner_components import weight_updater

    check, update = weight_updater.assert_weight_cache_inactive, weight_updater.get_model_loader

    def check_or_refuse(operation):
        if script().get("shares_weights"):
            raise RuntimeError(f"{operation} is not supported while the weight cache is active")
        return check(operation)

    def find_a_loader(*args, **kwargs):
        while script().get("update_blocked"):
            time.sleep(0.01)
        return None if script().get("update_fails") else update(*args, **kwargs)

    weight_updater.assert_weight_cache_inactive = check_or_refuse
    weight_updater.get_model_loader = find_a_loader


def watch_batches_and_loads():
    """Lists each step's requests, slows the load, and lets SGLang prefetch as beside a GPU."""
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.utils import weight_page_cache_prefetch as prefetch

    run, load = Scheduler.run_batch, ModelRunner.load_model

    def list_and_run(scheduler, batch, *args, **kwargs):
        if path := script().get("lists_batches_in"):
            with open(path, "a") as lines:
                print(*(req.rid for req in batch.reqs), file=lines)
        return run(scheduler, batch, *args, **kwargs)

    def load_slowly(*args, **kwargs):
        time.sleep(script().get("load_time", 0))
        return load(*args, **kwargs)

    Scheduler.run_batch, ModelRunner.load_model = list_and_run, load_slowly
    prefetch._gpu_has_dedicated_memory = lambda: True
    prefetch._read_through = lambda path, cancel: print(f"prefetching {path}", flush=True)


def slow_the_storage():
    """HiCache's real prefetch, from files that take as long to look up as the script says."""
    from sglang.srt.mem_cache.hicache_storage import HiCacheFile
    from sglang.srt.mem_cache.pool_host import common

    def slowed(look_up):
        def look_up_slowly(*args, **kwargs):
            while script().get("storage_blocks"):
                time.sleep(0.01)
            return look_up(*args, **kwargs)

        return look_up_slowly

    HiCacheFile.batch_exists = slowed(HiCacheFile.batch_exists)
    HiCacheFile.batch_exists_v2 = slowed(HiCacheFile.batch_exists_v2)
    # This pins the host cache, which needs a GPU driver.
    common._cuda_host_register = lambda *args, **kwargs: None
