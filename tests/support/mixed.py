"""Greedy requests with every kind of state that an interruption must keep."""

import json

from tests.support.calls import chunks
from tests.support.models import encode

TOKENS = 80
# The model spells it in 70 tokens, and the tokenizer in 9.
LONG_STOP = "x" * 70
STOPS = {"ignore_eos": False}
SCHEMA = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 60, "maxItems": 60}
KINDS = [
    {},
    {"stream": False},
    {"sampling": {"n": 3}},
    {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": 0},
    {"return_logprob": True, "token_ids_logprob": [5, 6], "stream": False},
    {"sampling": {"frequency_penalty": 2, "logit_bias": {"7": 20, "8": 19}}},
    {"sampling": {"presence_penalty": 2, "logit_bias": {"7": 9, "8": 8}}},
    {"sampling": {"repetition_penalty": 2, "logit_bias": {"7": 9, "8": 8}}},
    # It stops as soon as it may.
    {"sampling": STOPS | {"min_new_tokens": 70, "stop_token_ids": [9], "logit_bias": {"9": 99}}},
    # The stop string is longer than the break is late, so it spans it.
    {
        "sampling": STOPS | {"logit_bias": {str(*encode("x")): 99}, "stop": [LONG_STOP]},
        "stream": False,
    },
    {"sampling": {"regex": "(ab|cd){20}[0-9]{60}[x-z]{300}"}},
    {"sampling": {"json_schema": json.dumps(SCHEMA)}},
    {"require_reasoning": True},
    {"lora_id": "later"},
    {"lora_id": "later", "return_logprob": True, "sampling": {"n": 2, "stream_interval": 7}},
    {"return_hidden_states": True, "stream": False},
]


def seen(reader):
    """What must be equal, and the numbers that may differ by rounding."""
    exact, numbers = [], []
    for complete in reader.completes():
        streamed = chunks(reader.responses, complete.index)
        logprobs = complete.output_logprobs
        numbers += [*logprobs.token_logprobs]
        numbers += [each for chunk in streamed for each in chunk.output_logprobs.token_logprobs]
        numbers += [each.value for each in complete.input_logprobs.token_logprobs]
        for position in (*logprobs.top_logprobs, *logprobs.token_ids_logprobs):
            numbers += position.values
            position.ClearField("values")
        numbers += [each.values[0] for each in complete.all_hidden_states]
        for name in ("input_logprobs", "all_hidden_states"):
            complete.ClearField(name)
        logprobs.ClearField("token_logprobs")
        if len(reader.completes()) > 1:
            # Whether a sample finds its sibling's prompt cached is a matter of timing.
            complete.ClearField("cached_tokens")
        exact.append((complete, reader.tokens(complete.index)))
    return exact, numbers
