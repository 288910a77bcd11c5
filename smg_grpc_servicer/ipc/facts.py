"""What is true of a loaded engine. Workers validate and answer from this alone."""

from typing import Any, Literal

import msgspec

from smg_grpc_servicer.ipc.work import Generate, Tensor


class SampleImage(msgspec.Struct):
    """A small image as the model's own processor prepares it."""

    input_ids: list[int]
    pixels: Tensor
    extras: dict[str, Tensor]
    # Offset and length of its placeholder tokens.
    span: tuple[int, int]


class Tiling(msgspec.Struct):
    """An image is several tiles, each with a range of its own."""

    # It follows an image's last tile.
    end_token_id: int
    most_tiles: int


class Pooling(msgspec.Struct):
    """An image is patches with their positions, and each square of them becomes a token."""

    patch_size: int
    side: int
    # Whether the model takes each square as one large patch.
    is_done_before: bool


class Vision(msgspec.Struct, kw_only=True):
    # Whether the schedulers can open segments in this machine's /dev/shm.
    shared_memory: bool
    image_token_id: int | None = None
    # For models that count rotary positions from a marker before each image.
    start_token_id: int | None = None
    sample: SampleImage | None = None
    # For models that take a grid of patches: the side of the square that becomes one token.
    merge_size: int | None = None
    # In patches. Most towers' tables of positions end at 8,192, and their processors stop at 3,620.
    longest_side: int = 4096
    # Whether the positions of later tokens depend on the rows and columns of an image.
    has_grid_positions: bool = False
    # Whether every image or tile has the sample's shape and token count.
    fixed_size: bool = False
    tiling: Tiling | None = None
    pooling: Pooling | None = None
    # For models that must compute an image in one chunk.
    most_image_tokens: int | None = None
    # A further size to warm, for models that take several.
    larger_sample: SampleImage | None = None
    max_images: int | None = None
    # As in sglang/vision_families.py.
    needs_padded_prompt: bool = False
    needs_image_sizes: bool = False


class SeriesLayout(msgspec.Struct):
    """The labels and buckets of SGLang's front-end series."""

    labels: dict[str, str] = {}
    # None stands for SGLang's default.
    first_token: list[float] | None = None
    inter_token: list[float] | None = None
    end_to_end: list[float] | None = None


class Tracing(msgspec.Struct):
    """Where spans go, under --enable-trace."""

    endpoint: str
    service_name: str


class EngineFacts(msgspec.Struct, kw_only=True):
    sglang_version: str
    device: str
    dp_size: int
    pipeline_stages: int = 1
    nodes: int = 1
    # On a follower: where node 0's first scheduler listened when the model had loaded.
    rendezvous: tuple[str, int] | None = None
    is_generation: bool
    vocab_size: int
    context_length: int
    max_input_tokens: int
    max_total_tokens: int
    # Prompt and output together, where the KV cache allows fewer than the context.
    max_sequence_tokens: int | None = None
    # The most tokens that a scheduler gathers before it sends them, with and without streaming.
    stream_interval: int = 1
    unstreamed_interval: int = 50
    # Empty, or the algorithm of speculative decoding.
    speculation: str = ""
    # The most requests that can be sent at once without a refusal.
    max_batch: int | None = None
    type_vocab_size: int = 0
    disaggregation: Literal["null", "prefill", "decode"] = "null"
    needs_bootstrap: bool = False
    vision: Vision | None = None
    # Why a model that could take images is served without them.
    text_only_reason: str = ""
    # Whether a prefill server takes a request's rank from its room, whatever it is pinned to.
    follows_room: bool = False

    # Which requests a new engine can take up after their last token.
    continues: Literal["all", "unpenalized", "none", "disabled"] = "all"

    # A serialized SamplingParams, from --preferred-sampling-params.
    preferred_sampling: bytes = b""
    has_tokenizer: bool = True
    has_grammar: bool = True
    truncates_input: bool = False
    # Those that the tokenizer puts around and between an encoder's texts.
    framing_token_ids: list[int] = []
    hidden_states: Literal["none", "last", "full"] = "none"
    hidden_size: int = 0
    runs_logit_processors: bool = False
    has_lora: bool = False
    max_adapters: int | None = None
    tracing: Tracing | None = None
    tokenizer_dir: str | None = None
    series: SeriesLayout = msgspec.field(default_factory=SeriesLayout)

    # Further fields of GetModelInfoResponse, by name.
    model_info: dict[str, Any] = {}
    # For GetServerInfo; already free of secrets.
    server_args: dict[str, Any] = {}

    def sending_interval(self, work: Generate) -> int:
        """How many tokens a scheduler gathers. A worker gathers the rest of a longer interval."""
        if not work.stream:
            return self.unstreamed_interval
        asked: int = work.sampling.get("stream_interval", self.stream_interval)
        return min(asked, self.unstreamed_interval)
