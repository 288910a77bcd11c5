"""Writes a stream's output as GenerateResponse messages."""

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc.work import Finish
from smg_grpc_servicer.worker.eager_writer import EagerWriter, Write
from smg_grpc_servicer.worker.requests.logprobs import in_a_chunk
from smg_grpc_servicer.worker.requests.stream import Sample, Stream

# The router takes no larger response, and neither does a gRPC client by default.
LARGEST_RESPONSE_BYTES = 4 << 20


async def write_responses(stream: Stream, request_id: str, write: Write) -> None:
    cursors = [_Cursor(request_id, sample) for sample in stream.samples]
    eager = EagerWriter(write)

    def send_at_once(sample: Sample) -> bool:
        if not eager.is_idle():
            return False
        cursor = cursors[sample.index]
        if chunk := cursor.next_chunk():
            eager.start(chunk)
        return not (sample.breaks and cursor.is_behind)

    remaining = sum(not (sample.past and sample.past.is_complete) for sample in stream.samples)
    if remaining > 1:
        # The first sample goes ahead, and the router retries no refusal that follows a response.
        await stream.wait(samples=2)
    stream.send_at_once = send_at_once if EagerWriter.works else None
    try:
        while remaining:
            await stream.wait()
            if not eager.is_idle():
                await stream.unread.write(eager.flush())
            sample = stream.take_ready()
            # Read before writing: a sample that finishes meanwhile comes up again.
            finish = sample.finish
            cursor = cursors[sample.index]
            if stream.is_incremental and (chunk := cursor.next_chunk()):
                await stream.unread.write(write(chunk))
            if stream.is_incremental and cursor.is_behind:
                stream.mark_ready(sample)
            elif finish is not None:
                await stream.unread.write(write(_complete(request_id, sample, finish, cursor)))
                remaining -= 1
    finally:
        stream.send_at_once = None
        eager.close()


class _Cursor:
    """How much of one sample has been sent."""

    __slots__ = (
        *("_sample", "_tokens", "_logprob_bytes", "_sent_input"),
        *("_response", "_chunk", "_token_ids", "_counts"),
    )

    def __init__(self, request_id: str, sample: Sample) -> None:
        self._sample = sample
        past = sample.past
        self._tokens = len(past.tokens) if past else 0
        self._logprob_bytes = len(past.logprobs) if past else 0
        self._sent_input = bool(past and past.input_logprobs)
        # Refilling one message costs half as much as building a new one for each token.
        self._response = pb.GenerateResponse(request_id=request_id, chunk={"index": sample.index})
        self._chunk = self._response.chunk
        self._token_ids = self._chunk.token_ids
        self._counts = (0, 0, 0)

    @property
    def is_behind(self) -> bool:
        return self._tokens < len(self._sample.tokens)

    def fields_sent(self) -> list[str]:
        """Those that `complete` only repeats."""
        sent = {"output_logprobs": self._logprob_bytes, "input_logprobs": self._sent_input}
        return [name for name, was_sent in sent.items() if was_sent]

    def next_chunk(self) -> bytes | None:
        sample, chunk = self._sample, self._chunk
        tokens, logprob_bytes = len(sample.tokens), len(sample.logprobs)
        if sample.breaks and tokens - self._tokens > 1:
            ahead = (each for each in sample.breaks if each[0] > self._tokens)
            tokens, logprob_bytes = next(ahead, (tokens, logprob_bytes))
        unsent = tokens - self._tokens
        if unsent == 1 == len(self._token_ids):
            self._token_ids[0] = sample.tokens[tokens - 1]
        elif unsent or logprob_bytes != self._logprob_bytes:
            self._token_ids[:] = sample.tokens[self._tokens : tokens]
        else:
            return None
        chunk.completion_tokens = self._tokens = tokens
        counts = (sample.prompt_tokens, sample.cached_tokens, sample.reasoning_tokens)
        if counts != self._counts:
            chunk.prompt_tokens, chunk.cached_tokens, chunk.reasoning_tokens = self._counts = counts
        encoded = self._response.SerializeToString()
        if sample.stream.weights_note:
            encoded += _take_note(sample.stream)
        if sample.logprobs or sample.input_logprobs:
            return self._with_logprobs(encoded, logprob_bytes)
        return encoded

    def _with_logprobs(self, encoded: bytes, end: int) -> bytes:
        sample, chunk = self._sample, pb.GenerateStreamChunk
        unsent = bytes(sample.logprobs[self._logprob_bytes : end])
        encoded += in_a_chunk(unsent, chunk.OUTPUT_LOGPROBS_FIELD_NUMBER)
        self._logprob_bytes = end
        if sample.input_logprobs and not self._sent_input:
            encoded += in_a_chunk(sample.input_logprobs, chunk.INPUT_LOGPROBS_FIELD_NUMBER)
            self._sent_input = True
        return encoded


def _complete(request_id: str, sample: Sample, finish: Finish, cursor: _Cursor) -> bytes:
    response = pb.GenerateResponse(request_id=request_id)
    complete = response.complete
    complete.index = sample.index
    complete.output_ids.extend(sample.tokens)
    complete.finish_reason = finish.reason
    complete.prompt_tokens = sample.prompt_tokens
    complete.completion_tokens = len(sample.tokens)
    complete.cached_tokens = sample.cached_tokens
    complete.reasoning_tokens = sample.reasoning_tokens
    complete.spec_accepted_tokens = finish.spec_accepted_tokens
    complete.spec_draft_tokens = finish.spec_draft_tokens
    if isinstance(finish.matched, str):
        complete.matched_stop_str = finish.matched
    elif finish.matched is not None:
        complete.matched_token_id = finish.matched
    # A Resume may leave the earlier ones out, and the later ones alone would pass for all.
    lacks_logprobs = sample.past and sample.past.tokens and not sample.past.logprobs
    if sample.logprobs and not lacks_logprobs:
        complete.output_logprobs.MergeFromString(bytes(sample.logprobs))
    if sample.input_logprobs:
        complete.input_logprobs.MergeFromString(sample.input_logprobs)
    # Cached prompt tokens have no vector, so count back from the last token that was fed in.
    fed = sample.prompt_tokens + max(len(sample.tokens) - 1, 0)
    if (
        len(finish.hidden_states) not in (0, 1, fed - sample.cached_tokens)
        and finish.reason != "abort"
    ):
        # As after a retraction, which computes some positions twice.
        raise RequestError(
            "FAILED_PRECONDITION",
            f"the scheduler gave {len(finish.hidden_states)} hidden states for "
            f"{fed - sample.cached_tokens} positions",
        )
    for position, vector in enumerate(finish.hidden_states, fed - len(finish.hidden_states)):
        complete.all_hidden_states.add(values=vector, layer=-1, position=position)
    encoded = response.SerializeToString()
    for name in cursor.fields_sent():
        if len(encoded) + len(sample.stream.weights_note) > LARGEST_RESPONSE_BYTES:
            complete.ClearField(name)
            encoded = response.SerializeToString()
    return encoded + _take_note(sample.stream)


def _take_note(stream: Stream) -> bytes:
    note, stream.weights_note = stream.weights_note, b""
    return note
