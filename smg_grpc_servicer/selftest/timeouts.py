"""The timeouts that the self-test's measurements call for. None is below its default."""

import math

import msgspec

from smg_grpc_servicer.selftest.findings import Finding
from smg_grpc_servicer.settings import Settings

# A busy node, or a cold disk, is slower than the machine was during the test.
_MARGIN = 2
_STEPS_IN_A_STALL = 3
_STALLS_IN_A_HANG = 6
_LONG_ANSWER = 8192


class Timeout(msgspec.Struct):
    name: str
    seconds: int
    because: str


def recommend(findings: dict[str, Finding], context_length: int) -> list[Timeout]:
    usual, timeouts = Settings(), []

    def figure(check: str, name: str) -> float | None:
        return findings[check].figures.get(name) if check in findings else None

    def add(name: str, least: float, seconds: float, because: str) -> None:
        timeouts.append(Timeout(name, math.ceil(max(least, seconds)), because))

    if (step := figure("prefill", "slowest_step_seconds")) is not None:
        stall = _STEPS_IN_A_STALL * step
        add("--stall-timeout", usual.stall_timeout, stall, f"the slowest step took {step:.1f} s")
        because = f"it should be {_STALLS_IN_A_HANG} stall timeouts or more"
        add("--hang-timeout", usual.hang_timeout, _STALLS_IN_A_HANG * stall, because)
    if start := figure("start", "seconds"):
        because = f"the start took {start:.0f} s"
        add("startup probe", usual.least_restart_timeout, _MARGIN * start, because)
        if restart := figure("kill", "restart_seconds"):
            because += f", and a restart {restart:.0f} s"
        slower = max(start, restart or 0)
        add("--restart-timeout", usual.least_restart_timeout, _MARGIN * slower, because)
    if (rate := figure("throughput", "tokens_per_second")) and (
        streams := figure("throughput", "streams")
    ):
        tokens = min(_LONG_ANSWER, context_length)
        seconds = tokens * streams / rate
        because = f"{tokens} tokens would take {seconds:.0f} s at the speed of the test's batch"
        add("--drain-timeout", usual.drain_timeout, _MARGIN * seconds, because)
    return timeouts
