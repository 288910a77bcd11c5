"""Validates SamplingParams. A scheduler checks none of it, and some values crash it."""

import json
from typing import Any

from google.protobuf.json_format import MessageToDict
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import RequestError, invalid
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.work import CONSTRAINT_OPTIONS, MAX_CONSTRAINT_CHARACTERS
from smg_grpc_servicer.limits.checks import check_range, check_size, checked_token_ids

MAX_SAMPLES = 128
MAX_STOPS = 32
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_CUSTOM_PARAMS_BYTES = 1 << 16

# Beyond these, logits overflow to infinity, and sampling from NaN kills the whole batch.
_RANGES = {
    "temperature": (0.0, 1e6),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "frequency_penalty": (-2.0, 2.0),
    "presence_penalty": (-2.0, 2.0),
    "repetition_penalty": (0.0, 2.0),
}
_SMALLEST_REPETITION_PENALTY = 1e-6
_LARGEST_BIAS = 1e9
_SWITCHES = ("ignore_eos", "no_stop_trim", "skip_special_tokens", "spaces_between_special_tokens")


def sample_count(params: pb.SamplingParams) -> int:
    check_range("sampling_params.n", params.n, 0, MAX_SAMPLES)
    return params.n or 1


def sampling_options(params: pb.SamplingParams, facts: EngineFacts, room: int) -> dict[str, Any]:
    """The arguments of SGLang's SamplingParams. `room` is what the prompt leaves of the context."""
    options: dict[str, Any] = {name: getattr(params, name) for name in (*_RANGES, *_SWITCHES)}
    for name, (low, high) in _RANGES.items():
        if not low <= options[name] <= high:
            check_range(f"sampling_params.{name}", options[name], low, high)
    check_range("sampling_params.top_k", params.top_k, -1, 2**31 - 1)
    # Proto3 cannot tell these zeros from unset, and none of them can be meant.
    options["top_p"] = params.top_p or 1.0
    options["top_k"] = params.top_k if 0 < params.top_k < facts.vocab_size else -1
    penalty = options["repetition_penalty"] = params.repetition_penalty or 1.0
    check_range("sampling_params.repetition_penalty", penalty, _SMALLEST_REPETITION_PENALTY, 2)

    limit = min(params.max_new_tokens, room) if params.HasField("max_new_tokens") else room
    check_range("sampling_params.min_new_tokens", params.min_new_tokens, 0, limit)
    options["max_new_tokens"] = limit
    options["min_new_tokens"] = params.min_new_tokens
    if params.HasField("stream_interval"):
        check_range("sampling_params.stream_interval", params.stream_interval, 1, 2**31 - 1)
        options["stream_interval"] = params.stream_interval

    options |= _stops(params, facts)
    if params.logit_bias:
        options["logit_bias"] = _logit_bias(params, facts.vocab_size)
    if kind := params.WhichOneof("constraint"):
        if kind not in CONSTRAINT_OPTIONS:
            raise RequestError("UNIMPLEMENTED", f"sampling_params.{kind} is newer than this server")
        options[CONSTRAINT_OPTIONS[kind]] = _constraint(kind, getattr(params, kind), facts)
    if params.custom_params.fields:
        options["custom_params"] = _custom_params(params)
    return options


def _stops(params: pb.SamplingParams, facts: EngineFacts) -> dict[str, Any]:
    for name in ("stop", "min_new_tokens"):
        if getattr(params, name) and not facts.has_tokenizer:
            raise invalid(f"sampling_params.{name} cannot be used under --skip-tokenizer-init")
    check_size("sampling_params.stop", len(params.stop), MAX_STOPS)
    for text in params.stop:
        check_range("the length of a sampling_params.stop", len(text), 1, MAX_STOP_CHARACTERS)
    ids = checked_token_ids(
        "sampling_params.stop_token_ids",
        params.stop_token_ids,
        facts.vocab_size,
        MAX_STOP_TOKEN_IDS,
    )
    return {"stop": list(params.stop) or None, "stop_token_ids": ids or None}


def _logit_bias(params: pb.SamplingParams, vocab_size: int) -> dict[str, float]:
    check_size("sampling_params.logit_bias", len(params.logit_bias), vocab_size)
    for key, bias in params.logit_bias.items():
        if not (key.isascii() and key.isdigit() and len(key) < 12 and int(key) < vocab_size):
            raise invalid(
                f"sampling_params.logit_bias keys must be token ids below {vocab_size}, "
                f"not {key[:40]!r}"
            )
        check_range(f"sampling_params.logit_bias[{key}]", bias, -_LARGEST_BIAS, _LARGEST_BIAS)
    return dict(params.logit_bias)


def _constraint(kind: str, text: str, facts: EngineFacts) -> str:
    field = f"sampling_params.{kind}"
    if not facts.has_grammar:
        raise invalid(f"{field} needs a grammar backend, and this server runs without one")
    check_range(f"the length of {field}", len(text), 1, MAX_CONSTRAINT_CHARACTERS)
    if "\0" in text:
        raise invalid(f"{field} must not hold a NUL character")
    if kind in ("json_schema", "structural_tag"):
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise invalid(f"{field} is not valid JSON: {error}") from None
        if not isinstance(parsed, dict):
            raise invalid(f"{field} must be a JSON object")
    return text


def _custom_params(params: pb.SamplingParams) -> dict[str, Any]:
    field = "sampling_params.custom_params"
    check_size(field, params.custom_params.ByteSize(), MAX_CUSTOM_PARAMS_BYTES, "bytes")
    try:
        values = MessageToDict(params.custom_params)
    except ValueError as error:
        raise invalid(f"{field}: {error}") from None
    if "__req__" in values:
        raise invalid(f"{field}: the key __req__ is the scheduler's own")
    return {name: _restore_integers(value) for name, value in values.items()}


def _restore_integers(value: Any) -> Any:
    """A Struct has only doubles, and SGLang uses these numbers as token ids and counts."""
    if isinstance(value, list):
        return [_restore_integers(each) for each in value]
    if isinstance(value, dict):
        return {name: _restore_integers(each) for name, each in value.items()}
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value
