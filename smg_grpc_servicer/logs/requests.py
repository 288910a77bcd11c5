"""The lines that name requests. Their number is bounded, unless the operator asked for all."""

import asyncio
import logging
import re
import select
import sys
import time
from typing import Any

from smg_grpc_servicer.logs.lines import as_json, json_line, text_line

logger = logging.getLogger(__name__)

LONGEST_TEXT = 1000
# The router appends this for each try, and logs its id without it.
_TRY = re.compile(r"(?<=.)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\Z")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-")
_TELL_OF_THE_REST_AFTER = 5.0


def routers_id(request_id: str) -> str:
    return _TRY.sub("", request_id)


def ids_of(request_id: str, traceparent: str) -> dict[str, Any]:
    """The fields that lead to a request in the router's log and in a trace."""
    fields = {"request_id": request_id[:LONGEST_TEXT]}
    if (shorter := routers_id(request_id)) != request_id:
        fields["router_id"] = shorter[:LONGEST_TEXT]
    if trace := _TRACEPARENT.match(traceparent):
        fields["trace_id"] = trace[1]
    return fields


class _Allowance:
    def __init__(self, at_once: int, per_second: float) -> None:
        self._at_once, self._per_second = at_once, per_second
        self._left, self._counted_at = float(at_once), time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._left = min(self._at_once, self._left + (now - self._counted_at) * self._per_second)
        self._counted_at = now
        if has_one := self._left >= 1:
            self._left -= 1
        return has_one


class RequestLines:
    def __init__(self, process: str, log_format: str) -> None:
        self.process = process
        self.format = log_format
        # Room for all that a worker has in flight. Refusals must not use it up.
        self._for_losses = _Allowance(10_000, 20)
        self._for_refusals = _Allowance(1000, 5)
        self._unnamed = 0
        self._waiting: list[str] = []

    def tell_of_harm(self, fields: dict[str, Any], *, is_refusal: bool = False) -> None:
        if not logger.isEnabledFor(logging.WARNING):
            return
        if (self._for_refusals if is_refusal else self._for_losses).take():
            self.write("WARNING", fields)
            return
        if not self._unnamed:
            asyncio.get_running_loop().call_later(_TELL_OF_THE_REST_AFTER, self._tell_of_the_rest)
        self._unnamed += 1

    def write(self, level: str, fields: dict[str, Any]) -> None:
        """Whatever the log level. JSON keeps a caller's text on one line."""
        if self.format == "json":
            line = json_line(level, self.process, {"event": "request.finished", **fields})
        else:
            pairs = " ".join(f"{name}={as_json(value)}" for name, value in fields.items())
            line = text_line(level, self.process, f"request {pairs}")
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._flush)
        self._waiting.append(line + "\n")

    def close(self) -> None:
        self._flush()
        self._tell_of_the_rest()

    def _flush(self) -> None:
        """In few writes, since thousands can end at once. A pipe keeps a small write whole."""
        lines, self._waiting, piece = self._waiting, [], ""
        for line in lines:
            if piece and len(piece) + len(line) > select.PIPE_BUF:
                sys.stderr.write(piece)
                piece = ""
            piece += line
        if piece:
            sys.stderr.write(piece)

    def _tell_of_the_rest(self) -> None:
        if self._unnamed:
            logger.warning("%d more requests were hurt, too many to name", self._unnamed)
        self._unnamed = 0
