"""An SGLang plug-in that writes a line for each step to the file in $STEP_METER.

A line has the batch's size, the time, and the process's CPU seconds and page faults so far.
"""

import os
import resource
import time


def meter_steps():
    from sglang.srt.managers.scheduler import Scheduler

    run_batch = Scheduler.run_batch
    lines = os.open(os.environ["STEP_METER"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note_and_run(scheduler, batch, *args, **kwargs):
        size = len(batch.reqs) if batch.forward_mode.is_decode() else 0
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        os.write(lines, f"{size} {time.monotonic()} {time.process_time()} {faults}\n".encode())
        return run_batch(scheduler, batch, *args, **kwargs)

    Scheduler.run_batch = note_and_run
