"""One request in a worker, and the output that has gathered for each of its samples."""

import asyncio
import functools
import math
import time
from array import array
from collections import deque
from collections.abc import Callable

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc.calls import Gate
from smg_grpc_servicer.ipc.work import Embed, Finish, Generate
from smg_grpc_servicer.limits.unread import UnreadStreams
from smg_grpc_servicer.proto.streams_pb2 import ResponseWeights
from smg_grpc_servicer.recovery.attempts import Attempt, made_by
from smg_grpc_servicer.worker.requests.kept import Kept
from smg_grpc_servicer.worker.requests.past import Past, PastSample


@functools.lru_cache
def _note_of(weights_id: str) -> bytes:
    return ResponseWeights(weights_id=weights_id).SerializeToString()


class Sample:
    __slots__ = (
        *("stream", "index", "tokens", "last_token_at", "is_ready", "finish"),
        *("prompt_tokens", "cached_tokens", "reasoning_tokens", "input_logprobs", "logprobs"),
        *("is_continued", "dp_rank", "breaks", "due_at", "past", "retractions"),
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
        # In its current attempt.
        self.retractions = 0
        # What its client had got before a Resume.
        self.past: PastSample | None = None

    def resume(self, past: PastSample) -> None:
        self.past, self.input_logprobs = past, past.input_logprobs
        self.tokens.extend(past.tokens)
        self.logprobs += past.logprobs
        if past.counts is not None:
            self.prompt_tokens, self.cached_tokens, self.reasoning_tokens = past.counts
        if past.is_complete:
            self.finish = Finish("complete")
        elif past.counts and not past.tokens:
            # A request that only scores has one chunk.
            self.finish = Finish("length")
            self.stream.mark_ready(self)

    def is_due(self) -> bool:
        """Under its stream's `interval`. The first token goes at once."""
        if is_due := len(self.tokens) >= self.due_at:
            self.due_at = len(self.tokens) + self.stream.interval
        return is_due or self.finish is not None


class Stream:
    def __init__(self, work: Generate | Embed, unread: UnreadStreams, past: Past | None) -> None:
        self.unread = unread
        self.caller_id = work.caller_id
        self.lora_id = work.lora_id
        self.trace_headers = work.trace_headers
        self.attempts: list[Attempt] = []
        # Set if it can outlive its engine.
        self.kept: Kept | None = None
        self.id_prefix = work.id_prefix
        self.is_incremental = isinstance(work, Generate) and work.stream and not work.is_replay
        self.generates = isinstance(work, Generate)
        self.is_counted = not (work.is_warmup or work.is_replay)
        # Tokens to gather for a chunk, where the client asks for more than a scheduler gathers.
        self.interval = 0
        self.samples = [Sample(self, index, len(work.input_ids)) for index in range(work.samples)]
        self.started_at = time.monotonic()
        self.first_token_at: float | None = None
        # When tokens last came after a gap that was too long.
        self.long_gap_ended_at = -math.inf
        # Told of what a trace should show.
        self.on_event: Callable[[str], None] | None = None
        self.logprob_bytes = 0
        self.ready: deque[Sample] = deque()
        self.error: RequestError | None = None
        # Set only while the handler waits with nothing to do.
        self.waiter: asyncio.Future[None] | None = None
        # Returns False if the last write is still under way.
        self.send_at_once: Callable[[Sample], bool] | None = None
        # A relay's name for the call.
        self.ticket = ""
        # Whether another replica could go on from its tokens.
        self.is_resumable = False
        # As it was for its newest tokens.
        self.gate: Gate | None = None
        # The newest that its client has or is about to get, and the bytes that are yet to tell it.
        self.weights_id: str | None = None
        self.weights_note = b""
        self.past = past
        if past is not None:
            self.logprob_bytes = sum(len(s.logprobs) + len(s.input_logprobs) for s in past.samples)
            for sample, earlier in zip(self.samples, past.samples, strict=True):
                sample.resume(earlier)

    @property
    def is_live(self) -> bool:
        """Whether it needs more from an engine."""
        return self.error is None and any(sample.finish is None for sample in self.samples)

    @property
    def has_run_out(self) -> bool:
        """Whether every sample has come to its own end."""
        return all(each.finish and each.finish.reason != "abort" for each in self.samples)

    @property
    def has_sent(self) -> bool:
        return any(each.finish or (self.is_incremental and each.tokens) for each in self.samples)

    @property
    def last_heard_at(self) -> float:
        return max(self.started_at, *(sample.last_token_at for sample in self.samples))

    @property
    def made_by(self) -> int | None:
        """The number of the weights that its tokens are from."""
        return made_by(self.attempts) if any(each.tokens for each in self.samples) else None

    @property
    def is_suspect(self) -> bool:
        return self.kept is not None and self.kept.suspicion.stands(max(self.token_counts()))

    def note_weights(self, gate: Gate) -> None:
        """For tokens that were made under this gate."""
        self.gate, attempt = gate, self.attempts[-1]
        if attempt.weights is None:
            attempt.weights = gate.number_for(self.lora_id)
        weights_id = gate.weights_ids.get(self.lora_id or "", "") if self.is_resumable else ""
        if weights_id != self.weights_id:
            self.weights_id = weights_id
            self.weights_note = _note_of(weights_id)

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
