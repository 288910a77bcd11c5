"""Puts the instance's id into the names of multiprocessing's semaphores, for the sweep."""

import multiprocessing
import os
import secrets
from multiprocessing.synchronize import SemLock
from typing import Any

from smg_grpc_servicer.shm.names import semaphore_prefix


def name_semaphores_after(instance_id: str) -> None:
    """Processes that are spawned from this one inherit the prefix."""
    _config()["semprefix"] = "/" + semaphore_prefix(instance_id, os.getpgrp()).removesuffix("-")


def keep_semaphore_names() -> None:
    """joblib, which transformers imports if it can, replaces the base class's naming."""
    for kind in SemLock.__subclasses__():
        kind._make_name = staticmethod(_new_name)  # type: ignore[attr-defined]


def _new_name() -> str:
    return f"{_config()['semprefix']}-{secrets.token_hex(4)}"


def _config() -> Any:
    return multiprocessing.current_process()._config  # type: ignore[attr-defined]
