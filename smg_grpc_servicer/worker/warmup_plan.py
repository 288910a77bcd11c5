"""Which requests a warm-up sends."""

from typing import Any, NamedTuple

import msgspec
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.ipc.facts import EngineFacts, SampleImage
from smg_grpc_servicer.settings import Settings

_SHORT_PROMPT = 8
_NEW_TOKENS = 4
# An accelerator compiles and tunes kernels by shape. A CPU has none to compile.
_ACCELERATOR_LADDER = ([128, 512, 2048, 8192], [4, 16, 64])
_CPU_LADDER: tuple[list[int], list[int]] = ([], [2])

_SAMPLED = {"temperature": 0.7}
# What ordinary requests ask for, and an engine may compile at its first use. Each has the fields
# of a request's SamplingParams, then those of the request.
_FEATURES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "sampling": (_SAMPLED, {}),
    "top-p and top-k": ({**_SAMPLED, "top_p": 0.9, "top_k": 20}, {}),
    "min-p": ({**_SAMPLED, "top_p": 0.9, "top_k": 20, "min_p": 0.05}, {}),
    "frequency penalty": ({"frequency_penalty": 0.5}, {}),
    "presence penalty": ({"presence_penalty": 0.5}, {}),
    "repetition penalty": ({"repetition_penalty": 1.1}, {}),
    "logprobs": ({}, {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": 0}),
    # Any text: a decode server makes up the first token, and computes no mask if that is wrong.
    "grammar": ({"regex": r"[\s\S]+"}, {}),
}
_LARGER_IMAGE = "larger image"


class Step(NamedTuple):
    dp_rank: int
    prompt_tokens: int = _SHORT_PROMPT
    batch_size: int = 1
    with_image: bool = False
    # A rung of the ladder, which is skipped once the time budget is spent.
    is_optional: bool = False
    # A server that refuses a feature is not broken, so such a step may fail.
    feature: str = ""
    is_turned_off: bool = False

    @property
    def name(self) -> str:
        if self.feature or self.with_image:
            return self.feature or "image"
        return f"{self.batch_size} x {self.prompt_tokens} tokens"


def plan_steps(facts: EngineFacts, settings: Settings, *, engine_shapes: bool) -> list[Step]:
    ranks = range(facts.dp_size)
    longest = max(1, facts.max_input_tokens - _NEW_TOKENS)
    short = min(_SHORT_PROMPT, longest)
    steps = [Step(rank, short) for rank in ranks]
    vision = facts.vision if settings.warmup_image == "on" else None
    sample = vision.sample if vision and vision.max_images != 0 else None
    if sample is not None and len(sample.input_ids) <= longest:
        steps += [Step(rank, with_image=True) for rank in ranks]
    if not engine_shapes:
        return steps
    lengths, sizes = _CPU_LADDER if facts.device == "cpu" else _ACCELERATOR_LADDER
    if settings.warmup_prompt_lengths is not None:
        lengths = settings.warmup_prompt_lengths
    if settings.warmup_batch_sizes is not None:
        sizes = settings.warmup_batch_sizes
    largest = max(1, facts.max_total_tokens // (short + _NEW_TOKENS))
    largest = min(largest, facts.max_batch or largest)
    shapes = {(min(length, longest), 1) for length in lengths}
    shapes |= {(short, min(size, largest)) for size in sizes}
    for length, size in sorted(shapes - {(short, 1)}, key=lambda shape: shape[0] * shape[1]):
        steps += [Step(rank, length, size, is_optional=True) for rank in ranks]
    return steps


def feature_steps(facts: EngineFacts, settings: Settings) -> list[Step]:
    wanted = settings.warmup_features
    is_off = wanted == "off" or (wanted == "auto" and facts.device == "cpu")
    short = min(_SHORT_PROMPT, max(1, facts.max_input_tokens - _NEW_TOKENS))
    # torch compiles once for a batch of one, and once for all other sizes.
    sizes = (1,) if facts.max_batch == 1 else (1, 2)
    steps = [
        Step(rank, short, size, feature=feature, is_turned_off=is_off)
        for feature in (_FEATURES if facts.is_generation else ())
        for size in sizes
        for rank in range(facts.dp_size)
    ]
    if facts.vision and facts.vision.larger_sample:
        is_off |= settings.warmup_image == "off"
        step = Step(0, with_image=True, feature=_LARGER_IMAGE, is_turned_off=is_off)
        steps += [step._replace(dp_rank=rank) for rank in range(facts.dp_size)]
    return steps


def ordinary_tokens(count: int, facts: EngineFacts) -> list[int]:
    """Low ids are that in every vocabulary."""
    return [(10 + position % 64) % facts.vocab_size for position in range(count)]


def build_request(step: Step, facts: EngineFacts) -> pb.GenerateRequest | pb.EmbedRequest:
    ids = ordinary_tokens(step.prompt_tokens, facts)
    fields: dict[str, Any] = {"tokenized": {"input_ids": ids}}
    if step.with_image and facts.vision and facts.vision.sample:
        larger = facts.vision.larger_sample if step.feature == _LARGER_IMAGE else None
        fields = _image_fields(larger or facts.vision.sample)
    if not facts.is_generation:
        return pb.EmbedRequest(**fields)
    options, further = _FEATURES.get(step.feature, ({}, {}))
    sampling = pb.SamplingParams(max_new_tokens=_NEW_TOKENS, ignore_eos=True, **options)
    return pb.GenerateRequest(sampling_params=sampling, stream=True, **fields, **further)


def _image_fields(sample: SampleImage) -> dict[str, Any]:
    as_dict = msgspec.structs.asdict
    return {
        "tokenized": {"input_ids": sample.input_ids},
        "mm_inputs": pb.MultimodalInputs(
            pixel_values=as_dict(sample.pixels),
            model_specific_tensors={
                name: pb.TensorData(**as_dict(tensor)) for name, tensor in sample.extras.items()
            },
            mm_placeholders=[{"offset": sample.span[0], "length": sample.span[1]}],
        ),
    }
