"""The requests that a worker has in flight, and the output that has gathered for each.

Rows are appended to their sample as they arrive. If the stream has kept up, they are sent there
and then; if not, or if the sample ends, the handler is woken. There is no queue of chunks: a
handler that has fallen behind finds several tokens, and sends them as one.
"""

import asyncio
import time
from array import array
from collections import deque
from collections.abc import Callable

from smg_grpc_servicer.errors import RequestError, Trailers, unreturnable
from smg_grpc_servicer.ipc.link import MOST_BACKLOG_BYTES
from smg_grpc_servicer.ipc.manager_client import MANAGER_GONE, ManagerClient
from smg_grpc_servicer.ipc.work import Cancel, Detail, Embed, Finish, Generate, Row, scheduler_id
from smg_grpc_servicer.limits.unread import UnreadStreams
from smg_grpc_servicer.recovery.attempts import Attempt, made_by
from smg_grpc_servicer.stats import Tally
from smg_grpc_servicer.worker.corks import WORTH_A_CORK, Corks
from smg_grpc_servicer.worker.requests.front_end_meter import FrontEndMeter
from smg_grpc_servicer.worker.requests.kept import Kept
from smg_grpc_servicer.worker.requests.logprobs import encode_input_logprobs, encode_output_logprobs

_CHUNK_BYTES = 1 << 20


class Sample:
    __slots__ = (
        *("stream", "index", "tokens", "last_token_at", "is_ready", "finish"),
        *("prompt_tokens", "cached_tokens", "reasoning_tokens", "input_logprobs", "logprobs"),
        *("is_continued", "dp_rank", "breaks", "due_at"),
    )

    def __init__(self, stream: "Stream", index: int, prompt_tokens: int) -> None:
        self.stream = stream
        self.index = index
        self.tokens = array("I")
        self.last_token_at = 0.0
        self.is_ready = False
        self.finish: Finish | None = None
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        # Serialized messages. Joined, they parse as one whose lists are joined.
        self.input_logprobs = b""
        self.logprobs = bytearray()
        # Its prompt's counts are then those that the first engine gave.
        self.is_continued = False
        self.dp_rank: int | None = None
        # Where a chunk may end, in tokens and in bytes of `logprobs`: about once in each MiB.
        self.breaks: tuple[tuple[int, int], ...] = ()
        self.due_at = 0

    def is_due(self) -> bool:
        """Under its stream's `interval`. The first token goes at once."""
        if is_due := len(self.tokens) >= self.due_at:
            self.due_at = len(self.tokens) + self.stream.interval
        return is_due or self.finish is not None


class Stream:
    def __init__(self, work: Generate | Embed, unread: UnreadStreams) -> None:
        self.unread = unread
        self.caller_id = work.caller_id
        self.lora_id = work.lora_id
        self.trace_headers = work.trace_headers
        self.attempts: list[Attempt] = []
        # Set if it can outlive its engine.
        self.kept: Kept | None = None
        self.id_prefix = work.id_prefix
        self.is_incremental = isinstance(work, Generate) and work.stream and not work.is_replay
        self.is_counted = not (work.is_warmup or work.is_replay)
        # Tokens to gather for a chunk, where the client asks for more than a scheduler gathers.
        self.interval = 0
        self.samples = [Sample(self, index, len(work.input_ids)) for index in range(work.samples)]
        self.started_at = time.monotonic()
        self.first_token_at: float | None = None
        self.logprob_bytes = 0
        self.ready: deque[Sample] = deque()
        self.error: RequestError | None = None
        # Set only while the handler waits with nothing to do.
        self.waiter: asyncio.Future[None] | None = None
        # Returns False if the last write is still under way.
        self.send_at_once: Callable[[Sample], bool] | None = None

    @property
    def is_live(self) -> bool:
        """Whether it needs more from an engine."""
        return self.error is None and any(sample.finish is None for sample in self.samples)

    @property
    def has_sent(self) -> bool:
        return any(each.finish or (self.is_incremental and each.tokens) for each in self.samples)

    @property
    def made_by(self) -> int | None:
        """The number of the weights that its tokens are from."""
        return made_by(self.attempts) if any(each.tokens for each in self.samples) else None

    def token_counts(self) -> list[int]:
        return [len(sample.tokens) for sample in self.samples if sample.finish is None]

    def progress(self) -> list[list[int] | None]:
        return [None if sample.finish else sample.tokens.tolist() for sample in self.samples]

    def start_over(self) -> None:
        """Forget the output of unfinished samples, of which the client must have none."""
        for sample in self.samples:
            if sample.finish is None:
                self.logprob_bytes -= len(sample.input_logprobs) + len(sample.logprobs)
                del sample.tokens[:], sample.logprobs[:]
                sample.input_logprobs, sample.reasoning_tokens, sample.breaks = b"", 0, ()

    async def wait(self, samples: int = 1) -> None:
        while len(self.ready) < samples and self.error is None:
            self.waiter = asyncio.get_running_loop().create_future()
            await self.waiter

    def take_ready(self) -> Sample:
        """After `wait`, a sample with output to send. Raises RequestError if the request failed."""
        if self.error is not None:
            raise self.error
        sample = self.ready.popleft()
        sample.is_ready = False
        return sample

    def mark_ready(self, sample: Sample) -> None:
        if not sample.is_ready:
            sample.is_ready = True
            self.ready.append(sample)
            self.wake()

    def wake(self) -> None:
        waiter, self.waiter = self.waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)


class Streams:
    def __init__(self, tally: Tally, corks: Corks, max_output_bytes: int) -> None:
        self._tally = tally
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
        self.meter: FrontEndMeter | None = None
        self.unread = UnreadStreams()
        self.manager = ManagerClient(self._on_rows, self._on_manager_gone)
        self.manager_gone = asyncio.Event()

    @property
    def is_backed_up(self) -> bool:
        """Well before the link would give its peer up."""
        return self.manager.backlog > MOST_BACKLOG_BYTES // 4

    def open(self, work: Generate | Embed) -> Stream:
        """Send the work on. The caller must `close` the stream."""
        if not self.manager.connected:
            raise RequestError("UNAVAILABLE", MANAGER_GONE)
        if self.is_backed_up:
            raise RequestError(
                "RESOURCE_EXHAUSTED", "the request manager is not taking requests in"
            )
        stream = Stream(work, self.unread)
        self.start_attempt(stream, work)
        self._open[stream] = None
        return stream

    def open_for_later(self, work: Generate | Embed) -> Stream:
        """As `open`, but the first attempt is the caller's to start."""
        stream = Stream(work, self.unread)
        self._open[stream] = None
        return stream

    def start_attempt(self, stream: Stream, work: Generate | Embed) -> None:
        """Under new keys, so that no late row of an earlier attempt is taken for this one's."""
        work.trace_headers = stream.trace_headers
        if stream.attempts:
            work.is_retry, work.made_by = True, stream.made_by
            if isinstance(work, Generate):
                work.progress = stream.progress()
        work.key = self._next_key
        stream.attempts.append(Attempt(self.run, range(work.key, work.key + work.samples)))
        self._next_key += work.samples
        self.manager.send(work)
        for sample in stream.samples:
            if sample.finish is None:
                sample.is_continued = bool(sample.tokens)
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
                        sample.finish = Finish("abort")
                        stream.mark_ready(sample)

    def close(self, stream: Stream) -> None:
        del self._open[stream]
        self.suspend(stream)
        if stream.is_counted:
            self._count_end(stream)
        # These refer back to the stream, and would wait for the cycle collector.
        stream.samples.clear()
        stream.ready.clear()

    def prefill_pending_tokens(self) -> int:
        # A stream's samples share one prefill.
        firsts = (each for each in self._unfinished.values() if not each.index)
        return sum(each.prompt_tokens for each in firsts if not each.tokens)

    def has_streams(self) -> bool:
        return any(sample.stream.is_incremental for sample in self._unfinished.values())

    def fail_all(self, error: RequestError) -> None:
        for stream in self._open:
            self.fail(stream, error)

    def fail(self, stream: Stream, error: RequestError) -> None:
        self.lost += error.code == "UNAVAILABLE" and stream.is_counted and stream.is_live
        # The handler may be stuck writing to a client that does not read, so cancel from here.
        self.suspend(stream)
        stream.error = stream.error or RequestError(error.code, error.message, error.trailers)
        stream.wake()

    def _count_end(self, stream: Stream) -> None:
        stats, now, first = self._tally.stats, time.monotonic(), stream.samples[0]
        served = [sample for sample in stream.samples if sample.tokens or sample.finish]
        if served:
            stats.prompt_tokens += first.prompt_tokens
            stats.cached_tokens += first.cached_tokens
        if all(sample.finish and sample.finish.reason != "abort" for sample in stream.samples):
            stats.end_to_end.observe(now - stream.started_at)
        if self.meter is not None:
            for sample in served:
                self.meter.on_end(sample, now)

    def _count_tokens(self, sample: Sample, count: int, now: float) -> None:
        stats, stream = self._tally.stats, sample.stream
        stats.generated_tokens += count
        if self.meter is not None:
            self.meter.on_tokens(sample, count, now)
        # Unless a request streams, its tokens come in bursts of 50, which say nothing of latency.
        if not sample.last_token_at:
            stream.first_token_at = stream.first_token_at or now
            if stream.is_incremental:
                stats.first_token.observe(now - stream.started_at)
        elif stream.is_incremental:
            stats.inter_token.observe(now - sample.last_token_at, count)
        sample.last_token_at = now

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
        find = self._unfinished.get
        for key, tokens, detail in rows:
            sample = find(key)
            if sample is None:
                continue
            stream = sample.stream
            try:
                if detail is not None and not self._absorb(key, sample, detail):
                    continue
                if tokens:
                    sample.tokens.fromlist(tokens)
                    if (attempt := stream.attempts[-1]).weights is None:
                        attempt.weights = self.manager.gate.number_for(stream.lora_id)
                    if stream.is_counted:
                        self._count_tokens(sample, len(tokens), now)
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

    def _absorb(self, key: int, sample: Sample, detail: Detail) -> bool:
        """False if the request fails with this row."""
        stream, finish = sample.stream, detail.finish
        if finish is not None:
            del self._unfinished[key]
            if finish.code is not None:
                self.fail(stream, RequestError(finish.code, finish.message, _trailers(finish)))
                return False
            sample.finish = finish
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
    return (("smg-constraint-failed", "engine"),) if finish.fault == "constraint" else ()
