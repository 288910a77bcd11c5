"""--log-requests: one line for each request, as it ends."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc.calls import SetLogLevel
from smg_grpc_servicer.ipc.work import Embed, Generate
from smg_grpc_servicer.logs import TIME_FORMAT
from smg_grpc_servicer.rpc.health_service import Context
from smg_grpc_servicer.rpc.server import status_of
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.worker.requests.stream import Stream

# At level 2, as in SGLang: this many tokens from each end.
_ENDS = 1024
_LONGEST_TEXT = 1000


class Record:
    """A field with a value for each sample is a list only if there are several."""

    def __init__(self, level: int) -> None:
        self._level = level
        self.fields: dict[str, Any] = {}
        self._content: dict[str, Any] = {}

    def note_work(self, work: Generate | Embed) -> None:
        if work.lora_id:
            self._content["lora_id"] = work.lora_id[:_LONGEST_TEXT]
        if self._level >= 1 and isinstance(work, Generate):
            self._content["sampling"] = work.sampling
        if self._level >= 2:
            self._content["input_ids"] = self._shown(work.input_ids)

    def note_stream(self, stream: Stream, ids_by_attempt: list[list[str]]) -> None:
        *earlier, scheduler_ids = ids_by_attempt
        samples = stream.samples
        first_token_at = stream.first_token_at
        self.fields |= {
            "scheduler_id": _one_or_all(scheduler_ids),
            "dp_rank": _one_or_all([each.dp_rank for each in samples]),
            "prompt_tokens": samples[0].prompt_tokens,
            "cached_tokens": samples[0].cached_tokens,
            "completion_tokens": sum(len(each.tokens) for each in samples),
            "finish_reason": _one_or_all([each.finish and each.finish.reason for each in samples]),
            "first_token_seconds": first_token_at and round(first_token_at - stream.started_at, 4),
        }
        if earlier:
            self.fields["earlier_scheduler_ids"] = [ids[0] for ids in earlier]
        if self._level >= 2:
            self._content["output_ids"] = _one_or_all(
                [self._shown(each.tokens) for each in samples]
            )

    def all_fields(self) -> dict[str, Any]:
        return self.fields | self._content

    def _shown(self, tokens: Sequence[int]) -> list[object]:
        if self._level >= 3 or len(tokens) <= 2 * _ENDS:
            return list(tokens)
        return [*tokens[:_ENDS], "...", *tokens[-_ENDS:]]


class RequestLog:
    def __init__(self, settings: Settings) -> None:
        self.source = "worker"
        self._is_on = settings.log_requests
        self._level = settings.log_requests_level
        self._format = settings.log_requests_format

    def change(self, order: SetLogLevel) -> None:
        self._is_on = self._is_on if order.log_requests is None else order.log_requests
        self._level = self._level if order.log_requests_level is None else order.log_requests_level
        self._format = order.log_requests_format or self._format

    def record(
        self, method: str, caller_id: str, context: Context
    ) -> contextlib.AbstractContextManager[Record | None]:
        return self._recording(method, caller_id, context) if self._is_on else _NO_RECORD

    @contextlib.contextmanager
    def _recording(self, method: str, caller_id: str, context: Context) -> Iterator[Record]:
        record, began = Record(self._level), time.monotonic()
        head = {"request_id": caller_id[:_LONGEST_TEXT], "method": method, "status": "OK"}
        try:
            yield record
        except BaseException as error:
            head["status"] = status_of(error, context)
            # A refusal can quote a stop string or a grammar.
            if isinstance(error, RequestError) and (
                self._level or error.code != "INVALID_ARGUMENT"
            ):
                head["error"] = error.message[:_LONGEST_TEXT]
            raise
        finally:
            self._write(
                head | {"seconds": round(time.monotonic() - began, 4)} | record.all_fields()
            )

    def _write(self, fields: dict[str, Any]) -> None:
        """Whatever the log level, since this was asked for. JSON keeps a caller's text one line."""
        if self._format == "json":
            now = datetime.now(UTC).isoformat(timespec="milliseconds")
            line = _as_json({"timestamp": now, "event": "request.finished"} | fields)
        else:
            pairs = " ".join(f"{name}={_as_json(value)}" for name, value in fields.items())
            line = f"[{time.strftime(TIME_FORMAT)} {self.source}] INFO request {pairs}"
        sys.stderr.write(line + "\n")


_NO_RECORD = contextlib.nullcontext()
_as_json = json.JSONEncoder(separators=(",", ":"), default=str).encode


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values
