"""A line for each request that we hurt, and under --log-requests for every other one too."""

from collections.abc import Sequence
from typing import Any

from smg_grpc_servicer.ipc.calls import SetLogLevel
from smg_grpc_servicer.ipc.work import Embed, Generate
from smg_grpc_servicer.logs.requests import LONGEST_TEXT, RequestLines
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.worker.requests.stream import Stream

# At level 2, as in SGLang: this many tokens from each end.
_ENDS = 1024


class RequestLog:
    def __init__(self, settings: Settings) -> None:
        self.lines = RequestLines("worker", settings.request_lines_format)
        self.is_on = settings.log_requests
        self._level = settings.log_requests_level
        self._is_all_json = settings.log_format == "json"

    @property
    def level(self) -> int:
        """How much of a request's content its line may have."""
        return self._level if self.is_on else 0

    def change(self, order: SetLogLevel) -> None:
        self.is_on = self.is_on if order.log_requests is None else order.log_requests
        self._level = self._level if order.log_requests_level is None else order.log_requests_level
        if order.log_requests_format and not self._is_all_json:
            self.lines.format = order.log_requests_format


def work_fields(work: Generate | Embed, level: int) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if work.lora_id:
        fields["lora_id"] = work.lora_id[:LONGEST_TEXT]
    if level >= 1 and isinstance(work, Generate):
        fields["sampling"] = work.sampling
    if level >= 2:
        fields["input_ids"] = _shown(work.input_ids, level)
    return fields


def stream_fields(stream: Stream, ids_by_attempt: list[list[str]], level: int) -> dict[str, Any]:
    """A field with a value for each sample is a list only if there are several."""
    *earlier, scheduler_ids = ids_by_attempt
    samples, first_token_at = stream.samples, stream.first_token_at
    fields = {
        "scheduler_id": _one_or_all(scheduler_ids),
        "dp_rank": _one_or_all([each.dp_rank for each in samples]),
        "prompt_tokens": samples[0].prompt_tokens,
        "cached_tokens": samples[0].cached_tokens,
        "completion_tokens": sum(len(each.tokens) for each in samples),
        "finish_reason": _one_or_all([each.finish and each.finish.reason for each in samples]),
        "first_token_seconds": first_token_at and round(first_token_at - stream.started_at, 4),
    }
    if earlier:
        fields["earlier_scheduler_ids"] = [ids[0] for ids in earlier]
    if level >= 2:
        fields["output_ids"] = _one_or_all([_shown(each.tokens, level) for each in samples])
    return fields


def _shown(tokens: Sequence[int], level: int) -> list[object]:
    if level >= 3 or len(tokens) <= 2 * _ENDS:
        return list(tokens)
    return [*tokens[:_ENDS], "...", *tokens[-_ENDS:]]


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values
