"""--preferred-sampling-params: values for the fields that a request leaves unset."""

from typing import Any

from google.protobuf.json_format import ParseDict, ParseError
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import FatalError, RequestError
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.work import CONSTRAINT_OPTIONS
from smg_grpc_servicer.limits.sampling import sample_count, sampling_options

FLAG = "--preferred-sampling-params"
_FILLED_HERE = (
    # Unset at zero, which no request can mean, or when empty.
    *("top_p", "top_k", "repetition_penalty", "n"),
    *("stop", "stop_token_ids", "logit_bias", "custom_params"),
    *("max_new_tokens", "stream_interval", *CONSTRAINT_OPTIONS),
)
# Their zero is a value here. The router fills them in for its clients, from GetModelInfo.
_FILLED_BY_THE_ROUTER = ("temperature", "min_p")
_PROTO_NAMES = {option: field for field, option in CONSTRAINT_OPTIONS.items()}


def parse_preferred(given: dict[str, Any]) -> pb.SamplingParams:
    """From SGLang's names. Raises FatalError."""
    fields = {_PROTO_NAMES.get(name, name): value for name, value in given.items()}
    if others := [name for name in fields if name not in _FILLED_HERE + _FILLED_BY_THE_ROUTER]:
        takes = (
            CONSTRAINT_OPTIONS.get(name, name) for name in _FILLED_BY_THE_ROUTER + _FILLED_HERE
        )
        raise FatalError(
            f"{FLAG} cannot set {others[0]}, since no request can leave it unset. "
            f"It takes {', '.join(takes)}"
        )
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    try:
        return ParseDict(fields, pb.SamplingParams())
    except (ParseError, TypeError) as error:
        raise FatalError(f"{FLAG}: {error}") from None


def check_preferred(preferred: pb.SamplingParams, facts: EngineFacts) -> None:
    """Raises FatalError for a value that would fail every request."""
    try:
        sample_count(preferred)
        sampling_options(preferred, facts, facts.context_length)
    except RequestError as error:
        raise FatalError(f"{FLAG}: {error.message.replace('sampling_params.', '')}") from None


def with_preferred(params: pb.SamplingParams, preferred: bytes) -> pb.SamplingParams:
    filled = pb.SamplingParams.FromString(preferred)
    # A merge would join two lists. It does replace a number, and one constraint with another.
    for name in (*_FILLED_BY_THE_ROUTER, *(field.name for field, _ in params.ListFields())):
        filled.ClearField(name)
    filled.MergeFrom(params)
    return filled
