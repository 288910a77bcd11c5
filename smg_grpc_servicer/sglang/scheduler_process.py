"""What runs in each scheduler's process around SGLang's own entry point."""

import functools
import logging
import os
import sys
import tempfile
import threading
from dataclasses import dataclass
from typing import Any

from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.reports import EngineProcess, Failure
from smg_grpc_servicer.ipc.work import MAX_CONSTRAINT_CHARACTERS
from smg_grpc_servicer.manager.engine import PROBE_PREFIX, WARMUP_PREFIX
from smg_grpc_servicer.manager.notify import notify
from smg_grpc_servicer.sglang.versions import Sglang, import_sglang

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
        sgl = import_sglang()
        _mark_shared_memory(self.instance.id)
        _hide_own_requests(sgl)
        threading.stack_size(_THREAD_STACK_BYTES)
        logging.getLogger(sgl.Scheduler.__module__).addHandler(_CrashReporter(self.instance, name))
        sgl.run_scheduler_process(server_args, port_args, gpu_id, tp_rank, pp_rank, dp_rank, *rest)


class _CrashReporter(logging.Handler):
    """SGLang logs a scheduler's exception and swallows it; this is the only place to see it."""

    def __init__(self, instance: Instance, process_name: str) -> None:
        super().__init__(logging.ERROR)
        self._instance = instance
        self._process_name = process_name

    def emit(self, record: logging.LogRecord) -> None:
        error = sys.exception()
        if error is not None and str(record.msg).startswith("Scheduler hit an exception"):
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            # The supervisor ends us at once, so the traceback has to be written first.
            for handler in logging.getLogger().handlers:
                handler.handle(record)
            logging.getLogger(record.name).propagate = False
            notify(self._instance, Failure(f"{self._process_name} crashed: {cause}"))


def _mark_shared_memory(instance_id: str) -> None:
    """Put the instance id into the names of SGLang's segments, so that a sweep can tell whose."""
    from sglang.srt.utils import stale_shm_cleanup

    stale_shm_cleanup._SGL_SHM_PREFIX = f"sgl_shm_{instance_id}"


def _hide_own_requests(sgl: Sglang) -> None:
    """Our requests skip the prefix cache and the timings; probes skip logs and counters too."""
    enqueue = sgl.Scheduler._add_request_to_queue
    report_prefill = sgl.SchedulerMetricsReporter.report_prefill_stats

    @functools.wraps(enqueue)
    def enqueue_uncached(scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        if req.rid.startswith((PROBE_PREFIX, WARMUP_PREFIX)):
            req.skip_radix_cache_insert = True
            req.time_stats.enable_metrics = False
        return enqueue(scheduler, req, *args, **kwargs)

    @functools.wraps(report_prefill)
    def report_unless_probe(reporter: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
        if not (batch and batch.reqs and all(r.rid.startswith(PROBE_PREFIX) for r in batch.reqs)):
            report_prefill(reporter, batch, *args, **kwargs)

    sgl.Scheduler._add_request_to_queue = enqueue_uncached
    sgl.SchedulerMetricsReporter.report_prefill_stats = report_unless_probe
