"""Under --log-format json, makes an object of every line that is not one yet.

Libraries, native code and progress bars write what they like. So standard output and error
become a pipe, which every child inherits, and one thread passes its lines on.
"""

import atexit
import contextlib
import functools
import os
import re
import threading

import msgspec

from smg_grpc_servicer.logs.lines import json_line
from smg_grpc_servicer.logs.outlet import PATIENCE_AT_EXIT, drain_log, write_whole

_OUR_START = b'{"timestamp":"'
_LINE_END = re.compile(rb"[\r\n]")
_READ_BYTES = 1 << 16
_LONGEST_LINE_BYTES = 1 << 26


@functools.cache
def capture_other_output() -> None:
    """For the first of a program's processes."""
    log, (source, sink) = os.dup(2), os.pipe()
    for descriptor in (1, 2):
        os.dup2(sink, descriptor)
    os.close(sink)
    passing = threading.Thread(target=_pass_on, args=(source, log), daemon=True)
    passing.start()

    @atexit.register
    def finish() -> None:
        drain_log()
        for descriptor in (1, 2):
            os.dup2(log, descriptor)
        passing.join(PATIENCE_AT_EXIT)


def _pass_on(source: int, log: int) -> None:
    unfinished = bytearray()
    while data := os.read(source, _READ_BYTES):
        first, *others = _LINE_END.split(data)
        unfinished += first
        if others or len(unfinished) > _LONGEST_LINE_BYTES:
            lines = [bytes(unfinished), *others[:-1]]
            unfinished = bytearray(others[-1] if others else b"")
            write_whole(log, b"".join(map(_as_objects, lines)))
    write_whole(log, _as_objects(bytes(unfinished)))


def _as_objects(line: bytes) -> bytes:
    # A progress bar does not end its line before another process writes.
    before, start, rest = line.partition(_OUR_START)
    with contextlib.suppress(ValueError, RecursionError):
        if start and msgspec.json.decode(start + rest):
            return _wrapped(before) + start + rest + b"\n"
    return _wrapped(line)


def _wrapped(line: bytes) -> bytes:
    if not (text := line.decode(errors="backslashreplace").rstrip()):
        return b""
    return json_line("INFO", "other", {"message": text}).encode() + b"\n"
