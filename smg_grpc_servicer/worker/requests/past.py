"""What a resumed request's client has already got. Its responses are input, and are checked."""

import asyncio
from array import array
from dataclasses import dataclass, field

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import invalid
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.work import Generate
from smg_grpc_servicer.proto.streams_pb2 import ResumeRequest
from smg_grpc_servicer.recovery.moving import blameless
from smg_grpc_servicer.worker.requests.kept import why_not_continuable

_RESPONSES_BETWEEN_YIELDS = 1024


@dataclass(slots=True)
class PastSample:
    tokens: "array[int]" = field(default_factory=lambda: array("I"))
    # Prompt, cached and reasoning tokens, as in its newest chunk. None before the first.
    counts: tuple[int, int, int] | None = None
    input_logprobs: bytes = b""
    logprobs: bytearray = field(default_factory=bytearray)
    logprob_count: int = 0
    is_complete: bool = False


@dataclass(slots=True)
class Past:
    weights_id: str
    samples: list[PastSample]


async def read_past(resume: ResumeRequest, work: Generate, facts: EngineFacts) -> Past:
    """Raises RequestError."""
    if resume.responses and not resume.weights_id:
        raise invalid("weights_id is empty, and must be the one that the responses have named")
    past = Past(resume.weights_id, [PastSample() for _ in range(work.samples)])
    for number, response in enumerate(resume.responses):
        if misfit := _add(past, response, work):
            raise invalid(f"responses[{number}] {misfit}")
        if (number + 1) % _RESPONSES_BETWEEN_YIELDS == 0:
            await asyncio.sleep(0)
    for index, sample in enumerate(past.samples):
        if misfit := _misfit(sample, resume.request.sampling_params, work, facts):
            raise invalid(f"the responses of sample {index} {misfit}")
    if obstacle := _obstacle(past, work, facts):
        message = f"this request cannot be resumed here: {obstacle}"
        raise blameless("refused", message, "FAILED_PRECONDITION")
    return past


def _add(past: Past, response: pb.GenerateResponse, work: Generate) -> str:
    """Returns what is wrong with it, if anything is."""
    if (kind := response.WhichOneof("response")) is None:
        return "is neither a chunk nor a complete"
    if response.request_id != work.caller_id:
        return "has another request_id than the request"
    if (index := getattr(response, kind).index) >= work.samples:
        return f"has the index {index}, and the request has {work.samples} samples"
    sample = past.samples[index]
    if sample.is_complete:
        return f"comes after the complete of sample {index}"
    if kind == "complete":
        past.samples[index] = PastSample(is_complete=True)
        return ""
    if not work.stream:
        return "is a chunk, and the request does not stream"
    return _add_chunk(sample, response.chunk)


def _add_chunk(sample: PastSample, chunk: pb.GenerateStreamChunk) -> str:
    tokens = chunk.token_ids[:]
    sample.tokens.fromlist(tokens)
    if chunk.completion_tokens != len(sample.tokens):
        return (
            f"counts {chunk.completion_tokens} tokens, and its sample's chunks so far have "
            f"{len(sample.tokens)}: one is missing, repeated or out of order"
        )
    sample.counts = (chunk.prompt_tokens, chunk.cached_tokens, chunk.reasoning_tokens)
    if chunk.HasField("output_logprobs"):
        logprobs = chunk.output_logprobs
        if logprobs.token_ids[:] != tokens:
            return "has logprobs of other tokens than its own"
        sample.logprobs += logprobs.SerializeToString()
        sample.logprob_count += len(tokens)
    if chunk.HasField("input_logprobs"):
        sample.input_logprobs = chunk.input_logprobs.SerializeToString()
    return ""


def _misfit(
    sample: PastSample, params: pb.SamplingParams, work: Generate, facts: EngineFacts
) -> str:
    if sample.counts is None:
        return ""
    tokens, (prompt_tokens, cached_tokens, reasoning_tokens) = sample.tokens, sample.counts
    if not tokens and work.sampling["max_new_tokens"]:
        return "have no token"
    if params.HasField("max_new_tokens") and len(tokens) > params.max_new_tokens:
        return f"have {len(tokens)} tokens, and max_new_tokens is {params.max_new_tokens}"
    if (largest := max(tokens, default=0)) >= facts.vocab_size:
        return f"have the token {largest}, and the vocabulary has {facts.vocab_size}"
    if not params.ignore_eos and set(work.sampling["stop_token_ids"] or ()) & set(tokens[:-1]):
        return "go on after one of the stop_token_ids"
    # Some models expand an image's placeholder themselves.
    if prompt_tokens != len(work.input_ids) and work.images is None:
        return f"are for a prompt of {prompt_tokens} tokens, not of {len(work.input_ids)}"
    if cached_tokens > prompt_tokens or reasoning_tokens > len(tokens):
        return "count more cached or reasoning tokens than there are"
    if (sample.logprobs or sample.input_logprobs) and not work.return_logprob:
        return "have logprobs, for which the request does not ask"
    if sample.logprob_count not in (0, len(tokens)):
        return "have logprobs for only some of their tokens"
    return ""


def _obstacle(past: Past, work: Generate, facts: EngineFacts) -> str:
    longest = max(len(sample.tokens) for sample in past.samples)
    if longest > work.sampling["max_new_tokens"]:
        return f"it has {longest} tokens, and there is room for {work.sampling['max_new_tokens']}"
    return why_not_continuable(work, facts) if longest else ""
