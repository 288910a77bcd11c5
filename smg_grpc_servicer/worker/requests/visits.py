"""A client's Generate, Resume or Embed, from its arrival to what its caller got.

Each is counted once, and gets its log line and its span here.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from smg_grpc_servicer.errors import RequestError, one_line
from smg_grpc_servicer.ipc.ledger import Ledger
from smg_grpc_servicer.ipc.work import Embed, Generate
from smg_grpc_servicer.logs.requests import LONGEST_TEXT, ids_of
from smg_grpc_servicer.outcomes import HARMS, Outcome, Patience, outcome_of
from smg_grpc_servicer.recovery.moving import BLAMELESS, CONVICTED
from smg_grpc_servicer.rpc.health_service import Context
from smg_grpc_servicer.rpc.server import CLIENT_HAS_GONE, status_of
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.worker.requests.headers import read_headers
from smg_grpc_servicer.worker.requests.request_log import RequestLog, stream_fields, work_fields
from smg_grpc_servicer.worker.requests.stream import Stream
from smg_grpc_servicer.worker.requests.streams import Streams

if TYPE_CHECKING:
    from smg_grpc_servicer.worker.requests.spans import Tracer

# A Resume is the rest of a request that another replica has counted.
_COUNTED = ("Generate", "Embed")


class Visits:
    """What the visits to one worker share."""

    def __init__(self, settings: Settings, streams: Streams) -> None:
        self.streams = streams
        self.ledger = Ledger()
        self.log = RequestLog(settings)
        self.patience = Patience(settings.stall_timeout)
        self.tracer: Tracer | None = None
        # As the newest bulletin has it.
        self.engine_is_stuck = False
        # Set when this worker ends its calls. gRPC does so as if their callers had left.
        self.closing_reason = ""

    def count_unread(self, method: str, status: str) -> None:
        """For a call that ended before its request was parsed."""
        if method in _COUNTED:
            self.ledger.count(outcome_of(status))

    def close(self) -> None:
        self.log.lines.close()
        if self.tracer is not None:
            self.tracer.flush()


class Visit:
    def __init__(self, visits: Visits, method: str, request_id: str, context: Context) -> None:
        self._visits = visits
        self._method = method
        self._request_id = request_id[:LONGEST_TEXT]
        self._context = context
        self._began = time.monotonic()
        self.headers = headers = read_headers(context)
        tracer = visits.tracer
        self._span = tracer.start(method, self._request_id, headers.trace) if tracer else None
        # For SGLang's spans, which become children of ours.
        self.trace_headers = self._span.headers if self._span else None
        self._traceparent = (self.trace_headers or {}).get("traceparent", headers.traceparent)
        self._entry = visits.ledger.open(method, self._traceparent, self._request_id)
        self._outcome: Outcome | None = None
        self._fields: dict[str, Any] = {}

    def __enter__(self) -> "Visit":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        visits, outcome = self._visits, self._outcome or self._outcome_of(error)
        visits.ledger.close(self._entry)
        if self._method in _COUNTED:
            visits.ledger.count(outcome)
        is_quarantine = isinstance(error, RequestError) and CONVICTED in dict(error.trailers)
        is_hurt = outcome in HARMS or is_quarantine
        if not (is_hurt or visits.log.is_on or self._span):
            return
        status, cause = self._ending(error, is_quarantine)
        if self._span is not None:
            self._span.end(outcome, status)
        fields = ids_of(self._request_id, self._traceparent)
        fields |= {"method": self._method, "status": status, "outcome": outcome}
        fields |= {"quarantined": True} if is_quarantine else {}
        fields |= {"error": cause[:LONGEST_TEXT]} if cause else {}
        fields |= {"seconds": round(time.monotonic() - self._began, 4), **self._fields}
        if visits.log.is_on:
            visits.log.lines.write("INFO", fields)
        elif is_hurt:
            is_refusal = outcome in ("refused", "invalid")
            visits.log.lines.tell_of_harm(fields, is_refusal=is_refusal)

    def note_work(self, work: Generate | Embed) -> None:
        self._fields = work_fields(work, self._visits.log.level)
        if self._span is not None:
            self._span.note_work(work)

    @contextlib.contextmanager
    def following(self, stream: Stream, is_held: bool) -> Iterator[None]:
        """Must end while the stream still has its samples."""
        if self._span is not None:
            self._span.follow(stream, is_held=is_held)
        try:
            yield
        except BaseException as error:
            self._note_end(stream, error)
            raise
        self._note_end(stream, None)

    def _note_end(self, stream: Stream, error: BaseException | None) -> None:
        visits, streams = self._visits, self._visits.streams
        self._outcome = outcome = self._outcome_with(stream, error)
        if outcome == "abandoned":
            streams.meter.on_abandoned(stream, time.monotonic())
        if self._span is not None:
            self._span.note_end(stream)
        if visits.log.is_on or outcome in HARMS:
            ids = [streams.scheduler_ids(stream, n) for n in range(len(stream.attempts) or 1)]
            self._fields = stream_fields(stream, ids, visits.log.level) | self._fields

    def _outcome_with(self, stream: Stream, error: BaseException | None) -> Outcome:
        if error is None and stream.has_run_out:
            return "ok"
        ends = [each.finish for each in stream.samples if each.finish]
        aborts = [finish for finish in ends if finish.reason == "abort"]
        has_left = isinstance(error, CLIENT_HAS_GONE) and not self._visits.closing_reason
        if has_left and stream.has_run_out and not stream.ready:
            # The router drops a call as soon as it has the last response.
            return "ok"
        if has_left or any(finish.is_callers_wish for finish in aborts):
            return "abandoned" if self._was_owed(stream) else "cancelled"
        if aborts and stream.error is None:
            return "aborted"
        outcome = self._outcome_of(error)
        return "failed" if outcome == "refused" and stream.has_sent else outcome

    def _outcome_of(self, error: BaseException | None) -> Outcome:
        if error is None:
            return "ok"
        if isinstance(error, RequestError) and error.code == "UNAVAILABLE":
            return "refused" if (BLAMELESS, "refused") in error.trailers else "failed"
        return outcome_of(self._ending(error)[0])

    def _was_owed(self, stream: Stream) -> bool:
        now = time.monotonic()
        return not stream.has_run_out and self._visits.patience.was_owed(
            now - stream.last_heard_at,
            now - stream.long_gap_ended_at,
            is_stuck=self._visits.engine_is_stuck,
            hears_each_step=stream.is_incremental or not stream.first_token_at,
        )

    def _ending(self, error: BaseException | None, is_quarantine: bool = False) -> tuple[str, str]:
        """The status, and what may be logged of its cause."""
        if error is None:
            return "OK", ""
        if isinstance(error, CLIENT_HAS_GONE):
            reason = self._visits.closing_reason
            return ("UNAVAILABLE", reason) if reason else (status_of(error, self._context), "")
        status = status_of(error, self._context)
        # A refusal can quote a stop string or a grammar.
        is_private = status == "INVALID_ARGUMENT" and not (is_quarantine or self._visits.log.level)
        return status, "" if is_private else one_line(error)
