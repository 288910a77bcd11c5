"""What the self-test and its offline Engine say to each other, in lines of JSON."""

import msgspec

# How many of the likeliest tokens an answer with logprobs has at each position.
TOP_LOGPROBS = 20


class Answer(msgspec.Struct):
    """A greedy completion. The logprobs are there if they were asked for."""

    tokens: list[int]
    logprobs: list[float] = []
    likeliest: list[dict[int, float]] = []
    # From the prompt's second token on.
    prompt_logprobs: list[float] = []


class Setup(msgspec.Struct):
    """What the flags and the machine say, before any model is loaded."""

    versions: dict[str, str]
    devices: list[str]
    nodes: int
    disaggregation: str


class Call(msgspec.Struct):
    """Of a method of `sglang.offline.OfflineEngine`."""

    method: str
    arguments: list[object]


class Reply(msgspec.Struct):
    result: object = None
    error: str = ""
