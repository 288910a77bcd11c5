"""SGLang's messages, as the request manager's events. Either socket may carry any of them."""

import json
import logging
import math
import re
from collections.abc import Callable
from itertools import compress
from typing import Any

from smg_grpc_servicer.errors import Code, RequestError, encodable, unreturnable
from smg_grpc_servicer.ipc.work import Detail, Finish, Logprobs
from smg_grpc_servicer.manager.engine import EngineEvents, EngineRow
from smg_grpc_servicer.sglang import controls, versions
from smg_grpc_servicer.sglang.patches.continuations import HAD_ENDED
from smg_grpc_servicer.sglang.seam import Sglang

logger = logging.getLogger(__name__)

# SGLang says 503 for a full queue and for a request that it evicts or times out.
_CODES: dict[int, Code] = {429: "RESOURCE_EXHAUSTED", 503: "RESOURCE_EXHAUSTED"}
# The error types that patches/sampling_guard.py gives.
_FAULT_CODES: dict[Any, Code] = {"constraint": "FAILED_PRECONDITION", "nan": "INTERNAL"}
_PLAIN = (float, int, list)
# How SGLang begins to say that a prefill or decode peer has gone.
_LOST_PEER = re.compile(r"(Decode|Prefill) (handshake|bootstrap|transfer) failed")


class Outputs:
    def __init__(
        self,
        sgl: Sglang,
        events: EngineEvents,
        send_back: Callable[[Any], None],
        drafts_per_step: int,
        *,
        has_queue_times: bool = True,
    ) -> None:
        self._events = events
        self._sgl = sgl
        self._send_back = send_back
        self._drafts_per_step = drafts_per_step
        self._has_queue_times = has_queue_times
        # How many tokens each continued request had, until its first output.
        self.continued: dict[str, int] = {}
        self._handlers: dict[type, Callable[[Any], None]] = {
            sgl.BatchTokenIDOutput: self._on_tokens,
            sgl.BatchEmbeddingOutput: self._on_embeddings,
            sgl.HealthCheckOutput: self._on_health_signal,
            sgl.AbortReq: self._on_abort_notice,
            # The data-parallel controller learns of inactive ranks through the front end.
            sgl.ActiveRanksOutput: send_back,
        }

    def dispatch(self, message: Any) -> None:
        if handler := self._handlers.get(type(message)):
            handler(message)
        elif (call_id := getattr(message, "http_worker_ipc", None)) is not None:
            self._events.on_control_reply(call_id, controls.result_of(message))
        else:
            logger.debug("no use for %s", type(message).__name__)

    def _on_health_signal(self, signal: Any) -> None:
        self._events.on_health_signal(signal.rid, signal.http_worker_ipc)

    def _on_abort_notice(self, notice: Any) -> None:
        reason = notice.finished_reason or {"type": "abort", "message": notice.abort_message}
        detail = self._or_failure(notice.rid, lambda: Detail(finish=_finish(reason)))
        self._events.on_rows(None, [(notice.rid, [], detail)])

    def _on_embeddings(self, batch: Any) -> None:
        rows: list[EngineRow] = [
            (rid, [], self._or_failure(rid, self._embedding_detail, batch, row))
            for row, rid in enumerate(batch.rids or ())
        ]
        self._events.on_rows(None, rows)

    def _or_failure(self, rid: str, translate: Callable[..., Detail], *args: Any) -> Detail:
        """A row that we cannot read belongs to one request."""
        try:
            return translate(*args)
        except Exception as error:
            logger.exception("could not read a scheduler's output")
            self._send_back(self._sgl.AbortReq(rid=rid))
            return Detail.of_error(unreturnable(error))

    def _on_tokens(self, batch: Any) -> None:
        if not batch.rids:
            return
        tokens = list(versions.new_tokens(batch))
        rows = range(len(tokens))
        # Most rows are one token and nothing else. Only the others cost any work in Python.
        detailed = {
            *versions.rows_with_counts(batch, tokens),
            *compress(rows, batch.finished_reasons),
            *compress(rows, batch.reasoning_tokens or ()),
            *compress(rows, batch.output_token_logprobs_val or ()),
            *compress(rows, batch.input_token_logprobs_val or ()),
        }
        details: list[Detail | None] = [None] * len(tokens)
        for row in detailed:
            details[row] = self._or_failure(batch.rids[row], self._detail, batch, row, tokens[row])
        if self.continued:
            self._check_first_rows(batch, tokens, details)
        dp_rank = batch.dp_ranks[0] if batch.dp_ranks else None
        self._events.on_rows(dp_rank, list(zip(batch.rids, tokens, details, strict=True)))

    def _check_first_rows(
        self, batch: Any, tokens: list[list[int]], details: list[Detail | None]
    ) -> None:
        """A scheduler that overlooked a request's earlier tokens would send them a second time."""
        for row, rid in enumerate(batch.rids):
            earlier = self.continued.pop(rid, 0) if tokens[row] else 0
            reason = batch.finished_reasons[row]
            is_checked = earlier and not (reason and reason.get("status_code"))
            if reason and reason.get("err_type") == HAD_ENDED:
                # SGLang gives a request that it turns down a token of no meaning.
                tokens[row], details[row] = [], Detail(finish=_finish(reason))
            elif is_checked and batch.completion_tokens[row] != earlier + len(tokens[row]):
                self._send_back(self._sgl.AbortReq(rid=rid))
                error = RequestError("UNAVAILABLE", "the engine restarted, and could not go on")
                details[row] = Detail.of_error(error)

    def _queue_seconds(self, batch: Any, row: int) -> float | None:
        return versions.queue_seconds(batch, row) if self._has_queue_times else None

    def _embedding_detail(self, batch: Any, row: int) -> Detail:
        finish = _finish(batch.finished_reasons[row])
        if finish.reason != "abort":
            finish = _with_embedding(finish, versions.embedding(batch, row))
        waited = self._queue_seconds(batch, row)
        return Detail(*versions.prompt_counts(batch, row), finish=finish, queue_seconds=waited)

    def _detail(self, batch: Any, row: int, tokens: list[int]) -> Detail:
        detail = Detail(*versions.prompt_counts(batch, row))
        detail.queue_seconds = self._queue_seconds(batch, row)
        detail.retractions = versions.retractions(batch, row)
        detail.reasoning_tokens = _cell(batch.reasoning_tokens, row) or 0
        if batch.output_token_logprobs_val is not None:
            detail.input_logprobs = _input_logprobs(batch, row)
            detail.output_logprobs = _output_logprobs(batch, row, has_tokens=bool(tokens))
        if reason := batch.finished_reasons[row]:
            finish = detail.finish = _finish(reason)
            finish.hidden_states = _vectors(_cell(batch.output_hidden_states, row) or [])
            if detail.cached_tokens:
                finish.cache_sources = versions.cache_sources(batch, row)
            finish.spec_accepted_tokens = _cell(batch.spec_num_correct_drafts, row) or 0
            steps = _cell(batch.spec_verify_ct, row) or 0
            finish.spec_draft_tokens = steps * self._drafts_per_step
        return detail


def _cell(column: Any, row: int) -> Any:
    return column[row] if column else None


def _finish(reason: dict[str, Any]) -> Finish:
    if reason["type"] != "abort":
        matched = reason.get("matched")
        return Finish(reason["type"], matched[-1] if isinstance(matched, list) else matched)
    message, fault = encodable(reason.get("message") or ""), reason.get("err_type")
    if fault == HAD_ENDED:
        return _finish(json.loads(message))
    if message.startswith("Grammar accept_token failed"):
        message, fault = "the model's output left the constraint", "constraint"
    if fault == "unavailable" or _LOST_PEER.match(message):
        return Finish("abort", code="UNAVAILABLE", message=message)
    if fault in _FAULT_CODES:
        return Finish("abort", code=_FAULT_CODES[fault], message=message, fault=fault)
    status = int(reason.get("status_code") or 0)
    code = _CODES.get(status, "INVALID_ARGUMENT" if 400 <= status < 500 else "INTERNAL")
    return Finish("abort", code=code if status else None, message=message)


def _with_embedding(finish: Finish, value: Any) -> Finish:
    # A cross-encoder gives one bare score.
    vector = [value] if isinstance(value, float) else value
    if not isinstance(vector, list) or (vector and isinstance(vector[0], list)):
        message = "the model's embedding is sparse or per token, which EmbedResponse cannot carry"
        return Finish("abort", code="UNIMPLEMENTED", message=message)
    if not math.isfinite(sum(vector)):
        message = "the model's embedding is not finite"
        return Finish("abort", code="INTERNAL", message=message, fault="nan")
    finish.embedding = vector
    return finish


def _input_logprobs(batch: Any, row: int) -> Logprobs | None:
    if not (values := _cell(batch.input_token_logprobs_val, row)):
        return None
    top = (_column(batch.input_top_logprobs_val, row), _column(batch.input_top_logprobs_idx, row))
    return Logprobs(_plain(values), _column(batch.input_token_logprobs_idx, row), top)


def _output_logprobs(batch: Any, row: int, *, has_tokens: bool) -> Logprobs | None:
    top = (_column(batch.output_top_logprobs_val, row), _column(batch.output_top_logprobs_idx, row))
    logprobs = Logprobs([], [], top)
    # In a batch that generates, a request that only scores is given a token too, and loses it.
    if has_tokens:
        logprobs.values = _column(batch.output_token_logprobs_val, row)
        logprobs.token_ids = _column(batch.output_token_logprobs_idx, row)
    if asked := _column(batch.output_token_ids_logprobs_val, row):
        logprobs.requested = (asked, _column(batch.output_token_ids_logprobs_idx, row))
    return logprobs if logprobs.values or top[0] or asked else None


def _column(column: Any, row: int) -> list[Any]:
    cell = column[row] if column else None
    if type(cell) is list and len(cell) == 1 and type(cell[0]) in _PLAIN:
        return cell
    return [] if cell is None else _plain(cell)


def _plain(cell: Any) -> list[Any]:
    """Scoring requests leave tensors in place of lists."""
    return [each.tolist() if hasattr(each, "tolist") else each for each in cell]


def _vectors(nested: list[Any]) -> list[list[float]]:
    """A prefill gives a list of vectors, and a decode step gives one."""
    if nested and not isinstance(nested[0], list):
        return [nested]
    return [vector for inner in nested for vector in _vectors(inner)]
