"""One log format for our processes, and a stderr that cannot block them."""

import atexit
import contextlib
import io
import logging
import os
import queue
import select
import sys
import threading

TIME_FORMAT = "%Y-%m-%d %H:%M:%S"
_LEVELS = ("debug", "info", "warning", "error", "critical")
_OTHER_NAMES = {"warn": "warning", "fatal": "critical", "notset": "debug"}
_MOST_WAITING = 2000
# For the last lines of a process that ends.
_PATIENCE_AT_EXIT = 1.0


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
        written.wait(_PATIENCE_AT_EXIT)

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
        data = text.encode(self._encoding, "backslashreplace")
        # A log that has been closed is no reason to stop serving.
        with contextlib.suppress(OSError):
            while data:
                # Whoever shares the pipe may have made it non-blocking.
                select.select([], [2], [])
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(2, data) :]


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


def level_named(text: str) -> str:
    level = _OTHER_NAMES.get(text.lower(), text.lower())
    if level not in _LEVELS:
        raise ValueError(f"must be one of {', '.join(_LEVELS)}, not {text[:100]!r}")
    return level


def set_level(level: str) -> None:
    logging.getLogger("smg_grpc_servicer").setLevel(level.upper())


def configure_logging(role: str, level: str) -> None:
    # Not the root logger: in the request manager, SGLang takes that one over.
    handler = logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter(f"[%(asctime)s {role}] %(levelname)s %(message)s", TIME_FORMAT)
    )
    logger = logging.getLogger("smg_grpc_servicer")
    logger.handlers = [handler]
    logger.propagate = False
    set_level(level)
