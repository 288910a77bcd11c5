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


class Step(NamedTuple):
    dp_rank: int
    prompt_tokens: int = _SHORT_PROMPT
    batch_size: int = 1
    with_image: bool = False
    # A rung of the ladder, which is skipped once the time budget is spent.
    is_optional: bool = False


def plan_steps(facts: EngineFacts, settings: Settings, *, engine_shapes: bool) -> list[Step]:
    ranks = range(facts.dp_size)
    longest = max(1, facts.max_input_tokens - _NEW_TOKENS)
    short = min(_SHORT_PROMPT, longest)
    steps = [Step(rank, short) for rank in ranks]
    sample = facts.vision.sample if facts.vision and settings.warmup_image == "on" else None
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


def build_request(step: Step, facts: EngineFacts) -> pb.GenerateRequest | pb.EmbedRequest:
    # Low ids are ordinary tokens in every vocabulary.
    ids = [(10 + position % 64) % facts.vocab_size for position in range(step.prompt_tokens)]
    fields: dict[str, Any] = {"tokenized": {"input_ids": ids}}
    if step.with_image and facts.vision and facts.vision.sample:
        fields = _image_fields(facts.vision.sample)
    if not facts.is_generation:
        return pb.EmbedRequest(**fields)
    sampling = pb.SamplingParams(max_new_tokens=_NEW_TOKENS, ignore_eos=True)
    return pb.GenerateRequest(sampling_params=sampling, stream=True, **fields)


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
