"""Which spare processes to start, so that their imports of SGLang run beside the manager's.

A standby repeats how the running engine's were started. A first start has to guess, before SGLang
can be asked. A wrong guess costs time and nothing else.
"""

import argparse
import contextlib
import glob
import importlib
import os
import shutil
from pathlib import Path

import msgspec

from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.sglang import arguments, cpu, versions
from smg_grpc_servicer.standby.importing import resume_collections
from smg_grpc_servicer.standby.spares import Recipe, Role, Spares

_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
# What SGLang sets for its children unless the operator has.
_USUAL_VARIABLES = {
    "CUDA_DEVICE_MAX_CONNECTIONS": "8",
    "TRTLLM_ENABLE_PDL": "1",
    "CUTE_DSL_LOG_LEVEL": "30",
    "CUTE_DSL_LOG_TO_CONSOLE": "1",
    "SGLANG_ENABLE_TORCH_COMPILE": "0",
    "SGLANG_ENABLE_DETERMINISTIC_INFERENCE": "0",
}
_SIZES = {
    "tp": ("--tp-size", "--tensor-parallel-size", "--tp"),
    "pp": ("--pp-size", "--pipeline-parallel-size"),
    "dp": ("--dp-size", "--data-parallel-size", "--dp"),
    "attention": ("--attn-dp-size",),
    "nodes": ("--nnodes",),
}
# More would be a slip of the keyboard, and each takes a gigabyte.
_MOST_GUESSED = 16


def start_spares(instance: Instance, version: str) -> Spares:
    recipes = _recall(instance, "manager") or _guess(instance.settings, version)
    for recipe in recipes:
        if recipe.role == "controller":
            recipe.children = _recall(instance, "controller") or recipe.children
    return Spares(recipes, preload, instance.runtime_dir)


def finish_starting(instance: Instance, spares: Spares, parent: str) -> None:
    """`parent` has started all its processes."""
    spares.dismiss()
    with contextlib.suppress(OSError):
        _recipes_path(instance, parent).write_bytes(msgspec.json.encode(spares.recipes))


def preload(role: Role) -> None:
    sgl = versions.import_sglang()
    sgl.load_plugins()
    if role == "scheduler":
        importlib.import_module("sglang.srt.models.registry")
    importlib.import_module("smg_grpc_servicer.sglang.launch")
    resume_collections(in_a_hurry=role == "scheduler")


def _recipes_path(instance: Instance, parent: str) -> Path:
    return Path(instance.runtime_dir, f"recipes-of-{parent}")


def _recall(instance: Instance, parent: str) -> list[Recipe]:
    try:
        return msgspec.json.decode(_recipes_path(instance, parent).read_bytes(), type=list[Recipe])
    except (OSError, msgspec.DecodeError):
        return []


def _guess(settings: Settings, version: str) -> list[Recipe]:
    sizes, given = _sizes(settings), arguments.given_flags(settings)
    has_gpu = any(map(os.path.exists, _GPU_DEVICES))
    # SGLang would start each scheduler under numactl, on the node of its GPU.
    is_bound = has_gpu and shutil.which("numactl") and glob.glob("/sys/devices/system/node/node1")
    has_attention_dp = sizes["attention"] > 1 or "--enable-dp-attention" in given
    ranks = sizes["tp"] * sizes["pp"] * (1 if has_attention_dp else sizes["dp"])
    count = ranks // max(1, sizes["nodes"])
    if is_bound or not 0 < count <= _MOST_GUESSED:
        return []
    usual = _USUAL_VARIABLES | versions.usual_variables(version)
    if not has_gpu:
        usual |= cpu.likely_variables(given, ranks, parses_flags=settings.engine_args_fd is None)
    variables: dict[str, str | None] = {
        name: value for name, value in usual.items() if name not in os.environ
    }
    if sizes["dp"] == sizes["attention"] == 1:
        return [Recipe("scheduler", variables)] * count
    if has_attention_dp and versions.starts_attention_ranks_itself(version):
        return [Recipe("controller", variables), *[Recipe("scheduler", variables)] * count]
    return [Recipe("controller", variables, children=[Recipe("scheduler", {})] * count)]


def _sizes(settings: Settings) -> dict[str, int]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for size, options in _SIZES.items():
        parser.add_argument(*options, dest=size, nargs="?", default="1")
    in_file = [f"--{key}={value}" for key, value in settings.engine_config.items()]
    texts = vars(parser.parse_known_args([*in_file, *settings.engine_argv])[0])
    return {size: int(text) if str(text).isdecimal() else 0 for size, text in texts.items()}
