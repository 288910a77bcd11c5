"""Inference, as it passes between a worker and the request manager."""

import itertools
from typing import Any, Literal

import msgspec

from smg_grpc_servicer.errors import Code, RequestError

# Workers refuse a longer grammar, and schedulers size their stacks for this one.
MAX_CONSTRAINT_CHARACTERS = 1 << 18
# Each kind's name in SGLang's SamplingParams, by its field in a request.
CONSTRAINT_OPTIONS = {
    "regex": "regex",
    "json_schema": "json_schema",
    "ebnf_grammar": "ebnf",
    "structural_tag": "structural_tag",
}
# Request ids start with one of these. SGLang gives the first the treatment of a probe.
PROBE_PREFIX = "HEALTH_CHECK"
WARMUP_PREFIX = "w"
CLIENT_PREFIX = "r"
REPLAY_PREFIX = "t"
# The ids of control calls start with this.
CALL_PREFIX = "control-"


def scheduler_id(worker_serial: int, key: int, prefix: str) -> str:
    """A sample's id in the schedulers. SGLang aborts by prefix, so all have the same width."""
    return f"{prefix}{worker_serial:04x}{key:012x}"


class Tensor(msgspec.Struct):
    dtype: str
    shape: list[int]
    data: bytes

    def row(self, index: int) -> "Tensor":
        size = len(self.data) // self.shape[0]
        return Tensor(
            self.dtype, [1, *self.shape[1:]], self.data[index * size : (index + 1) * size]
        )


class ImagePart(msgspec.Struct):
    """What the prefix cache takes for one image."""

    # Its share of the first dimension of the pixels.
    rows: int
    # Of its pixels and its other tensors, so that the cache tells it apart without reading them.
    digest: int = 0


class Images(msgspec.Struct, kw_only=True):
    pixels: Tensor
    extras: dict[str, Tensor]
    # Offset and length of each image's placeholder tokens.
    spans: list[tuple[int, int]]
    token_id: int | None
    # One for each span, or one for them all where the model's layout is unknown.
    parts: list[ImagePart] = []
    # Of the single part that stands in if none is given.
    digest: int = 0
    # In place of `pixels.data`, a name in /dev/shm for each part of the first sample, then for
    # each of the second, and so on.
    segments: list[str] = []

    def __post_init__(self) -> None:
        self.parts = self.parts or [ImagePart(self.pixels.shape[0], self.digest)]

    def segments_of(self, sample: int) -> list[str]:
        count = len(self.parts)
        return self.segments[sample * count : (sample + 1) * count]

    def pixels_by_part(self) -> list[memoryview]:
        data = memoryview(self.pixels.data)
        row_bytes = len(data) // self.pixels.shape[0]
        ends = itertools.accumulate((part.rows * row_bytes for part in self.parts), initial=0)
        return [data[start:end] for start, end in itertools.pairwise(ends)]

    def extras_by_part(self) -> list[dict[str, Tensor]]:
        """With several parts, each of these tensors has a row for each."""
        count = len(self.parts)
        if count == 1:
            return [self.extras]
        return [{name: each.row(row) for name, each in self.extras.items()} for row in range(count)]


class Bootstrap(msgspec.Struct):
    host: str
    port: int | None
    room: int


class Work(msgspec.Struct, kw_only=True, omit_defaults=True, tag=True):
    # The worker's number for the first sample; the others follow it.
    key: int = 0
    samples: int = 1
    caller_id: str = ""
    input_ids: list[int]
    images: Images | None = None
    dp_rank: int | None = None
    lora_id: str | None = None
    trace_headers: dict[str, str] | None = None
    is_warmup: bool = False
    # A suspect's last steps, run again in a trial. No client gets their tokens.
    is_replay: bool = False
    # An earlier engine has had it.
    is_retry: bool = False
    # The number of the weights that made its tokens so far, as in a Gate.
    made_by: int | None = None
    # The weights id of the tokens that it has brought from another replica, until it makes one.
    resumed_from: str | None = None

    @property
    def id_prefix(self) -> str:
        return (
            WARMUP_PREFIX if self.is_warmup else REPLAY_PREFIX if self.is_replay else CLIENT_PREFIX
        )


class Generate(Work, kw_only=True):
    # Keyword arguments of SGLang's SamplingParams.
    sampling: dict[str, Any]
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: int = 0
    token_ids_logprob: list[int] | None = None
    return_hidden_states: bool = False
    require_reasoning: bool = False
    logit_processor: str | None = None
    bootstrap: Bootstrap | None = None
    # After a restart or for a Resume, each sample's tokens so far; None for one that has finished.
    progress: list[list[int] | None] | None = None
    # Each sample ends after at most this many more.
    further_tokens: int | None = None
    # Requests with different keys share nothing in the prefix cache.
    cache_key: str | None = None

    def sampling_of(self, sample: int) -> dict[str, Any]:
        if self.further_tokens is None:
            return self.sampling
        earlier = self.progress[sample] if self.progress else None
        end = len(earlier or ()) + self.further_tokens
        limits = ("max_new_tokens", "min_new_tokens")
        return self.sampling | {name: min(self.sampling[name], end) for name in limits}


class Embed(Work, kw_only=True):
    token_type_ids: list[int] | None = None
    # A cross-encoder's query and document, in place of `input_ids`.
    text_pair: tuple[str, str] | None = None


class Cancel(msgspec.Struct, tag=True):
    keys: list[int]


# The values and the token ids of several candidates, at each position.
Candidates = tuple[list[list[float] | None], list[list[int] | None]]


class Logprobs(msgspec.Struct, array_like=True):
    values: list[float | None]
    token_ids: list[int]
    top: Candidates
    requested: Candidates = ([], [])


class Finish(msgspec.Struct, omit_defaults=True):
    reason: str
    matched: int | str | None = None
    # Set when the request failed.
    code: Code | None = None
    message: str = ""
    trailers: tuple[tuple[str, str], ...] = ()
    # Set when it failed in sampling: the model's numbers, or the request's constraint.
    fault: Literal["nan", "constraint"] | None = None
    embedding: list[float] = []
    hidden_states: list[list[float]] = []
    spec_accepted_tokens: int = 0
    spec_draft_tokens: int = 0
    # For an abort: an Abort call named it, and no operator ended it.
    is_callers_wish: bool = False
    # Cached prompt tokens by where they were found, if the scheduler says.
    cache_sources: dict[str, int] | None = None


class Detail(msgspec.Struct, omit_defaults=True):
    """What few rows carry: counts on the first and last, logprobs when asked for."""

    prompt_tokens: int | None = None
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    input_logprobs: Logprobs | None = None
    output_logprobs: Logprobs | None = None
    finish: Finish | None = None
    dp_rank: int | None = None
    # Both so far, in this scheduler.
    queue_seconds: float | None = None
    retractions: int = 0

    @classmethod
    def of_error(cls, error: RequestError) -> "Detail":
        trailers = tuple((name, str(value)) for name, value in error.trailers)
        return cls(finish=Finish("abort", None, error.code, error.message, trailers))


# A sample's key and its new tokens.
Row = tuple[int, list[int], Detail | None]


class Rows(msgspec.Struct, tag=True):
    rows: list[Row]
