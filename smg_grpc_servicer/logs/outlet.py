"""A stderr that cannot block a process."""

import atexit
import contextlib
import io
import os
import queue
import select
import sys
import threading

_MOST_WAITING = 2000
# For the last lines of a process that ends.
PATIENCE_AT_EXIT = 1.0


class _Outlet(io.TextIOBase):
    """A thread does the writing, so a pipe that nobody reads costs lines and nothing else."""

    def __init__(self) -> None:
        self.dropped = 0
        self._waiting: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        self._encoding = sys.stderr.encoding
        threading.Thread(target=self._write_out, daemon=True).start()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._encoding

    def fileno(self) -> int:
        return 2

    def isatty(self) -> bool:
        return os.isatty(2)

    def write(self, text: str) -> int:
        if self._waiting.qsize() < _MOST_WAITING:
            self._waiting.put(text)
        else:
            self.dropped += text.count("\n")
        return len(text)

    def drain(self) -> None:
        written = threading.Event()
        self._waiting.put(written)
        written.wait(PATIENCE_AT_EXIT)

    def _write_out(self) -> None:
        admitted = 0
        while True:
            item = self._waiting.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            self._write_whole(item)
            if (missing := self.dropped - admitted) and self._waiting.empty():
                admitted += missing
                self._write_whole(f"{missing} log lines were dropped: the log was not being read\n")

    def _write_whole(self, text: str) -> None:
        write_whole(2, text.encode(self._encoding, "backslashreplace"))


def write_whole(descriptor: int, data: bytes) -> None:
    # A log that has been closed is no reason to stop serving.
    with contextlib.suppress(OSError):
        while data:
            # Whoever shares the pipe may have made it non-blocking.
            select.select([], [descriptor], [])
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(descriptor, data) :]


def never_block_on_stderr() -> None:
    """For the start of each of a server's own processes."""
    if not isinstance(sys.stderr, _Outlet):
        sys.stderr = _Outlet()
        atexit.register(drain_log)


def drain_log() -> None:
    if isinstance(sys.stderr, _Outlet):
        sys.stderr.drain()


def dropped_log_lines() -> int:
    return sys.stderr.dropped if isinstance(sys.stderr, _Outlet) else 0
