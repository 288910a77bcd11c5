"""Names in /dev/shm and the temp directory. Writers, readers and the sweep all use these."""

import os
import re
from pathlib import Path

SHM_DIR = Path("/dev/shm")
ARGS_SEGMENT = re.compile(r"multi_tokenizer_args_(?P<owner>(\d+_)?\d+)")


def pid_namespace() -> int | None:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return None


def owner_key(pid: int) -> str:
    """Containers that share /dev/shm are often all pid 1, so the namespace comes first."""
    namespace = pid_namespace()
    return str(pid) if namespace is None else f"{namespace}_{pid}"


def args_segment_name(pid: int) -> str:
    return f"multi_tokenizer_args_{owner_key(pid)}"


def warmup_lock_name(owner: str) -> str:
    return f"smg_warmup_{owner}.lock"


def image_segment_prefix(instance_id: str, worker_pid: int) -> str:
    return f"smg_image_{instance_id}_{worker_pid}_"


def semaphore_prefix(instance_id: str, engine_group: int) -> str:
    return f"smg_{instance_id}-{engine_group}-"


def shm_namespace_id() -> str:
    """The router's way to tell whether two processes share /dev/shm; empty when unknown."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id}:{SHM_DIR.stat().st_dev}"
    except OSError:
        return ""
