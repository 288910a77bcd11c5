"""The timeouts in force. Unless one is given, it follows from this server's own start."""

import msgspec

from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.settings import Settings

# As SGLang allows.
_LEAST_WARMUP = 600.0
_LEAST_WARMUP_OF_A_PAIR = 1800.0
_LEAST_CONTROL = 600.0
# A disk's cache can be colder than at the start, and the machine busier.
_MARGIN = 2


class TimeLimits(msgspec.Struct, frozen=True, tag=True):
    restart: float
    resume: float
    warmup: float
    control: float


def time_limits(
    settings: Settings, lifecycle: Lifecycle, *, is_in_a_pair: bool, is_updated: bool
) -> TimeLimits:
    """After an update, a restart loads the command line's weights and then the new ones."""
    load, least = lifecycle.first_steps.get("loading", 0.0), settings.least_restart_timeout
    start = sum(lifecycle.first_steps.values()) + (load if is_updated else 0.0)
    restart = settings.restart_timeout or max(least, _MARGIN * start)
    least_warmup = _LEAST_WARMUP_OF_A_PAIR if is_in_a_pair else _LEAST_WARMUP
    return TimeLimits(
        restart=restart,
        # A second failure may come during a restart.
        resume=settings.resume_timeout or max(least, 2 * restart),
        warmup=settings.warmup_timeout or max(least_warmup, _MARGIN * load),
        control=settings.control_timeout or max(_LEAST_CONTROL, _MARGIN * load),
    )


def usual_seconds(lifecycle: Lifecycle, *, is_updated: bool) -> float:
    """How long the current step of a restart took last time; 0 where that says nothing."""
    state = lifecycle.run.state
    if state == "restoring" and is_updated:
        state = "loading"
    return lifecycle.last_steps.get(state, 0.0) if state in ("loading", "warming") else 0.0
