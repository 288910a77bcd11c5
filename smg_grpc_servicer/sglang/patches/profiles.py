"""Lets a profile that cannot be written fail its call, and not the scheduler."""

import contextlib
import logging
from typing import Any

from smg_grpc_servicer.errors import one_line
from smg_grpc_servicer.sglang.patches.patching import replace, wrap
from smg_grpc_servicer.sglang.seam import Sglang

logger = logging.getLogger(__name__)


def survive_unwritable_profiles(sgl: Sglang) -> None:
    from torch.profiler import profile

    errors: list[Exception] = []

    # Caught here too, so that this rank still reaches the barrier at which the others wait.
    @wrap(profile, "export_chrome_trace")
    def export_or_note(export: Any, *args: Any, **kwargs: Any) -> None:
        try:
            export(*args, **kwargs)
        except (OSError, RuntimeError) as error:
            errors.append(error)

    @wrap(sgl.SchedulerProfilerManager, "_stop_profile")
    def stop_or_fail(stop: Any, profiler: Any, *args: Any, **kwargs: Any) -> Any:
        errors.clear()
        try:
            reply = stop(profiler, *args, **kwargs)
        except (OSError, RuntimeError) as error:
            errors.append(error)
            _reset(profiler)
        if not errors:
            return reply
        message = f"the profile could not be written: {one_line(errors[0])}"
        logger.error(message)
        return sgl.ProfileReqOutput(success=False, message=message)


def _reset(profiler: Any) -> None:
    if profiler.torch_profiler is not None:
        with contextlib.suppress(RuntimeError):
            profiler.torch_profiler.stop()
    replace(profiler, "torch_profiler", None)
    replace(profiler, "profile_in_progress", False)
    replace(profiler, "profiler_start_forward_ct", None)
