"""Finds and ends the processes that the self-test has started."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import psutil

from smg_grpc_servicer.waiting import wait_for

LOOK_EVERY = 0.1
# A process with much memory on a GPU takes a while to give it back.
_SECONDS_TO_DIE = 60


def family_of(pid: int) -> list[psutil.Process]:
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def still_running(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    running = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


async def survivors(
    processes: Iterable[psutil.Process], seconds: float = _SECONDS_TO_DIE
) -> list[psutil.Process]:
    awaited = list(processes)
    await wait_for(lambda: not still_running(awaited), seconds)
    return still_running(awaited)


def send_signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def last_line(log: Path) -> str:
    lines = log.read_text(errors="replace").strip().splitlines()
    return lines[-1] if lines else "its log is empty"
