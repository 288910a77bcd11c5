"""Hints to the kernel and the allocator. A worker runs rightly where they are refused."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator

_GROWTH_WORTH_A_TRIM = 32 << 20
# A trim can fall while gRPC is receiving the next large request, so one that frees too little is
# tried again at this many calls before what remains is taken to be in use.
_ATTEMPTS = 40
# M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.
_MALLOC_LIMITS = {-1: 4 << 20, -3: 1 << 20}


@contextlib.contextmanager
def new_threads_do_not_preempt() -> Iterator[None]:
    """For the block in which grpc.aio starts its poller thread.

    Each finished write wakes that thread. On a shared core it would interrupt the event loop once
    for each token; under SCHED_BATCH it takes the whole batch when the loop is done.
    """
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        if thread.native_id is not None:
            with contextlib.suppress(OSError):
                os.sched_setscheduler(thread.native_id, os.SCHED_BATCH, os.sched_param(0))


class HeapTrimmer:
    """glibc keeps the freed pieces of a large request, which can be hundreds of MiB."""

    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        self._trim = getattr(libc, "malloc_trim", None)
        # Left alone, glibc raises these after a large request, to keep 64 MiB for each thread
        # where no trim reaches.
        for option, size in _MALLOC_LIMITS.items() if self._trim else ():
            libc.mallopt(option, size)
        self._trimmed_to = _resident_bytes()
        self._attempts = 0

    def trim_if_grown(self) -> None:
        resident = _resident_bytes()
        if self._trim and resident - self._trimmed_to > _GROWTH_WORTH_A_TRIM:
            self._trim(0)
            self._attempts += 1
            if self._attempts == _ATTEMPTS:
                self._trimmed_to, self._attempts = _resident_bytes(), 0
        else:
            self._attempts = 0
            self._trimmed_to = min(self._trimmed_to, resident)


def _resident_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0
