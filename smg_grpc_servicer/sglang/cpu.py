"""Running SGLang on a machine with no accelerator."""

import logging
import os
from typing import Any

logger = logging.getLogger(__name__)

PLATFORM_NAME = "smg_cpu"
NO_COMPILER = "TORCHDYNAMO_DISABLE"

_DEFAULTS: dict[str, list[str]] = {
    "--device": ["cpu"],
    "--attention-backend": ["torch_native"],
    "--lora-backend": ["torch_native"],
    "--dtype": ["float32"],
    "--max-total-tokens": ["8192"],
    "--disable-custom-all-reduce": [],
    # An idle scheduler otherwise spins on a core that the model needs.
    "--sleep-on-idle": [],
}
_ACCELERATORS = ("cuda", "xpu", "npu", "hpu", "musa", "mlu", "mps")


def activate_platform() -> str | None:
    """SGLang's platform entry point. A plug-in outranks CUDA, so it waits to be named."""
    if os.environ.get("SGLANG_PLATFORM") != PLATFORM_NAME:
        return None
    return "smg_grpc_servicer.sglang.cpu_platform:PlainCpuPlatform"


def choose_cpu_flags(given: set[str]) -> list[str]:
    """The flags to add to the `given` ones. Call this before SGLang is imported."""
    if _platform_is_chosen(given) or _has_accelerator():
        return []
    os.environ["SGLANG_PLATFORM"] = PLATFORM_NAME
    flags = [
        word for flag, values in _DEFAULTS.items() if flag not in given for word in (flag, *values)
    ]
    logger.info("no accelerator found, so running on the CPU with: %s", " ".join(flags))
    return flags


def share_cores(args: Any) -> None:
    """SGLang wants a NUMA node for each CPU rank unless told which cores each may use."""
    ranks = args.dp_size * args.tp_size * args.pp_size
    if os.environ.get("SGLANG_PLATFORM") == PLATFORM_NAME:
        for name, value in _variables_for_sharing(ranks).items():
            os.environ.setdefault(name, value)


def likely_variables(given: set[str], ranks: int, *, parses_flags: bool) -> dict[str, str]:
    """What the functions here will set if there is no accelerator. It imports nothing."""
    variables = {} if "--enable-torch-compile" in given else {NO_COMPILER: "1"}
    is_ours = parses_flags and not _platform_is_chosen(given)
    if is_ours or os.environ.get("SGLANG_PLATFORM") == PLATFORM_NAME:
        variables |= {"SGLANG_PLATFORM": PLATFORM_NAME, **_variables_for_sharing(ranks)}
    return variables


def turn_compiling_off(args: Any) -> None:
    """SGLang compiles some sampling code at first use. That takes a minute and a C++ compiler."""
    if args.device == "cpu" and not args.enable_torch_compile:
        os.environ.setdefault(NO_COMPILER, "1")


def _platform_is_chosen(given: set[str]) -> bool:
    is_another = os.environ.get("SGLANG_PLATFORM", PLATFORM_NAME) != PLATFORM_NAME
    return "--device" in given or is_another or bool(os.environ.get("SGLANG_USE_CPU_ENGINE"))


def _variables_for_sharing(ranks: int) -> dict[str, str]:
    if ranks == 1:
        return {}
    cores = sorted(os.sched_getaffinity(0))
    shares = [cores[rank::ranks] or [cores[rank % len(cores)]] for rank in range(ranks)]
    return {
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join(",".join(map(str, share)) for share in shares),
        # Each rank would start a thread for every core, and they would spin waiting for each other.
        "OMP_NUM_THREADS": str(min(map(len, shares))),
        # torch's CUDA build ships NCCL, which SGLang would load and fail on.
        "SGLANG_NCCL_SO_PATH": "/nonexistent",
    }


def _has_accelerator() -> bool:
    import torch

    return any(
        hasattr(torch, name) and getattr(torch, name).is_available() for name in _ACCELERATORS
    )
