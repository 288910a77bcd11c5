"""The requests that a worker has in flight, and the rows that arrive for them.

Rows are appended to their sample as they arrive. If the stream has kept up, they are sent there
and then; if not, or if the sample ends, the handler is woken. There is no queue of chunks: a
handler that has fallen behind finds several tokens, and sends them as one.
"""

import asyncio
import time

from smg_grpc_servicer.errors import RequestError, Trailers, unreturnable
from smg_grpc_servicer.ipc.link import MOST_BACKLOG_BYTES
from smg_grpc_servicer.ipc.manager_client import MANAGER_GONE, ManagerClient
from smg_grpc_servicer.ipc.work import Cancel, Detail, Embed, Finish, Generate, Row, scheduler_id
from smg_grpc_servicer.limits.unread import UnreadStreams
from smg_grpc_servicer.recovery.attempts import Attempt
from smg_grpc_servicer.recovery.moving import blameless
from smg_grpc_servicer.shm.images import remove_segments
from smg_grpc_servicer.worker.corks import WORTH_A_CORK, Corks
from smg_grpc_servicer.worker.requests.logprobs import encode_input_logprobs, encode_output_logprobs
from smg_grpc_servicer.worker.requests.meter import Meter
from smg_grpc_servicer.worker.requests.past import Past
from smg_grpc_servicer.worker.requests.stream import Sample, Stream

_CHUNK_BYTES = 1 << 20


class Streams:
    def __init__(self, meter: Meter, corks: Corks, max_output_bytes: int) -> None:
        self.meter = meter
        self._corks = corks
        self._max_output_bytes = max_output_bytes
        self._next_key = 0
        self._unfinished: dict[int, Sample] = {}
        # In the order of their arrival.
        self._open: dict[Stream, None] = {}
        self.serial = 0
        # The engine run that `manager` leads to.
        self.run = 0
        # Requests that have ended UNAVAILABLE, since the worker last reset this.
        self.lost = 0
        self.unread = UnreadStreams()
        self.manager = ManagerClient(self._on_rows, self._on_manager_gone)
        self.manager_gone = asyncio.Event()

    @property
    def is_backed_up(self) -> bool:
        """Well before the link would give its peer up."""
        return self.manager.backlog > MOST_BACKLOG_BYTES // 4

    def open(self, work: Generate | Embed, past: Past | None = None) -> Stream:
        """Send the work on. The caller must `close` the stream."""
        if not self.manager.connected:
            raise blameless("refused", MANAGER_GONE)
        if self.is_backed_up:
            raise RequestError(
                "RESOURCE_EXHAUSTED", "the request manager is not taking requests in"
            )
        stream = Stream(work, self.unread, past)
        if stream.is_live:
            self.start_attempt(stream, work)
        elif work.images is not None:
            remove_segments(work.images.segments)
        self._open[stream] = None
        return stream

    def open_for_later(self, work: Generate | Embed, past: Past | None) -> Stream:
        """As `open`, but the first attempt is the caller's to start."""
        stream = Stream(work, self.unread, past)
        self._open[stream] = None
        return stream

    def start_attempt(self, stream: Stream, work: Generate | Embed) -> None:
        """Under new keys, so that no late row of an earlier attempt is taken for this one's."""
        work.trace_headers = stream.trace_headers
        stream.gate = None
        if stream.attempts:
            work.is_retry, work.made_by = True, stream.made_by
        if isinstance(work, Generate) and (stream.attempts or stream.past):
            work.progress = stream.progress()
        if stream.past and work.made_by is None:
            work.resumed_from = stream.past.weights_id or None
        work.key = self._next_key
        stream.attempts.append(Attempt(self.run, range(work.key, work.key + work.samples)))
        self._next_key += work.samples
        self.manager.send(work)
        for sample in stream.samples:
            if sample.finish is None:
                sample.is_continued, sample.retractions = bool(sample.tokens), 0
                self._unfinished[work.key + sample.index] = sample

    def suspend(self, stream: Stream) -> None:
        """Take it from the engine. Its client goes on waiting."""
        keys = stream.attempts[-1].keys if stream.attempts else ()
        if live := [key for key in keys if self._unfinished.pop(key, None)]:
            self.manager.send(Cancel(live))

    @property
    def unfinished(self) -> int:
        """Samples that need more from an engine, with those that wait for the next one."""
        if self.manager.connected:
            return len(self._unfinished)
        return sum(len(stream.token_counts()) for stream in self.live())

    def oldest_at(self) -> float | None:
        return next((stream.started_at for stream in self._open if stream.is_counted), None)

    def live(self) -> list[Stream]:
        return [stream for stream in self._open if stream.is_live]

    def scheduler_ids(self, stream: Stream, attempt: int = -1) -> list[str]:
        keys = stream.attempts[attempt].keys if stream.attempts else ()
        return [scheduler_id(self.serial, key, stream.id_prefix) for key in keys]

    def abort(self, caller_id: str | None) -> None:
        """With the tokens that are here. None stands for all that an earlier engine has had."""
        for stream in self.live():
            is_older = any(
                each.run != self.run or not self.manager.connected for each in stream.attempts
            )
            if is_older if caller_id is None else stream.caller_id == caller_id:
                self.suspend(stream)
                for sample in stream.samples:
                    if sample.finish is None:
                        sample.finish = Finish("abort", is_callers_wish=caller_id is not None)
                        stream.mark_ready(sample)

    def close(self, stream: Stream) -> None:
        del self._open[stream]
        self.suspend(stream)
        if stream.is_counted:
            self.meter.on_end(stream, time.monotonic())
        # These refer back to the stream, and would wait for the cycle collector.
        stream.samples.clear()
        stream.ready.clear()

    def prefill_pending_tokens(self) -> int:
        # A stream's samples share one prefill.
        firsts = (each for each in self._unfinished.values() if not each.index)
        return sum(each.prompt_tokens for each in firsts if not each.tokens)

    def has_streams(self) -> bool:
        return any(sample.stream.is_incremental for sample in self._unfinished.values())

    def fail_all(self, reason: str, *, is_orderly: bool) -> None:
        error, excused = RequestError("UNAVAILABLE", reason), blameless("drain", reason)
        for stream in self._open:
            is_excused = is_orderly and not (stream.is_live and stream.is_suspect)
            self.fail(stream, excused if is_excused else error)

    def fail(self, stream: Stream, error: RequestError) -> None:
        self.lost += error.code == "UNAVAILABLE" and stream.is_counted and stream.is_live
        # The handler may be stuck writing to a client that does not read, so cancel from here.
        self.suspend(stream)
        stream.error = stream.error or RequestError(error.code, error.message, error.trailers)
        stream.wake()

    def _on_manager_gone(self) -> None:
        for stream in self.live():
            if stream.kept is None:
                self.fail(stream, RequestError("UNAVAILABLE", MANAGER_GONE))
        self.manager_gone.set()

    def _on_rows(self, rows: list[Row]) -> None:
        if len(rows) < WORTH_A_CORK:
            self._deliver(rows)
        else:
            with self._corks.corked():
                self._deliver(rows)

    def _deliver(self, rows: list[Row]) -> None:
        now = time.monotonic()
        find, gate, count_tokens = self._unfinished.get, self.manager.gate, self.meter.on_tokens
        for key, tokens, detail in rows:
            sample = find(key)
            if sample is None:
                continue
            stream = sample.stream
            try:
                if detail is not None and not self._absorb(key, sample, detail, now):
                    continue
                if stream.gate is not gate:
                    stream.note_weights(gate)
                if tokens:
                    sample.tokens.fromlist(tokens)
                    if stream.is_counted:
                        count_tokens(sample, len(tokens), now)
                if stream.interval and not sample.is_due():
                    continue
                is_sent = not stream.is_incremental or (
                    stream.waiter and stream.send_at_once and stream.send_at_once(sample)
                )
                if is_sent and sample.finish is None:
                    continue
            except Exception as error:  # noqa: BLE001 - a row belongs to one request
                self.fail(stream, unreturnable(error))
                continue
            stream.mark_ready(sample)

    def _absorb(self, key: int, sample: Sample, detail: Detail, now: float) -> bool:
        """False if the request fails with this row."""
        stream, finish = sample.stream, detail.finish
        if finish is not None:
            del self._unfinished[key]
            if finish.code is not None:
                self.fail(stream, RequestError(finish.code, finish.message, _trailers(finish)))
                return False
            sample.finish = finish
        if stream.is_counted:
            self.meter.on_detail(sample, detail, now)
        if detail.prompt_tokens is not None and not sample.is_continued:
            sample.prompt_tokens, sample.cached_tokens = detail.prompt_tokens, detail.cached_tokens
        if detail.dp_rank is not None:
            sample.dp_rank = detail.dp_rank
        sample.reasoning_tokens = detail.reasoning_tokens or sample.reasoning_tokens
        if detail.input_logprobs is not None:
            sample.input_logprobs = encode_input_logprobs(detail.input_logprobs)
            stream.logprob_bytes += len(sample.input_logprobs)
        if detail.output_logprobs is not None:
            encoded = encode_output_logprobs(detail.output_logprobs)
            before = len(sample.logprobs)
            if before and before // _CHUNK_BYTES != (before + len(encoded)) // _CHUNK_BYTES:
                sample.breaks += ((len(sample.tokens), before),)
            sample.logprobs += encoded
            stream.logprob_bytes += len(encoded)
        if stream.logprob_bytes > self._max_output_bytes:
            # Not RESOURCE_EXHAUSTED: the router would retry it on every other worker.
            message = (
                f"the logprobs that this request asks for exceed "
                f"--max-output-mib ({self._max_output_bytes >> 20})"
            )
            self.fail(stream, RequestError("INVALID_ARGUMENT", message))
            return False
        return True


def _trailers(finish: Finish) -> Trailers:
    # With this one, the router answers 422.
    return (
        (("smg-constraint-failed", "engine"),) if finish.fault == "constraint" else finish.trailers
    )
