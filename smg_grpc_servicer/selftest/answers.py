"""The checks of what the server answers."""

import asyncio
import json
import math
import re

from smg_grpc_servicer.ipc.offline import Answer
from smg_grpc_servicer.selftest.agreement import count_near_ties, logprob_differences, tolerance_of
from smg_grpc_servicer.selftest.findings import (
    CheckError,
    Comparison,
    DoesNotApplyError,
    Finding,
    passed,
)
from smg_grpc_servicer.selftest.subject import Subject

_TOKENS = 32
_SCORED_TOKENS = 16
_PATTERN = r"(north|south)-[0-9]{3}-(open|shut)"
_COLOURS = ["red", "green", "blue"]
_SCHEMA = {"type": "string", "enum": _COLOURS}


async def tokens(subject: Subject) -> Comparison:
    subject.require_generation()
    prompts, count = subject.prompts, subject.tokens_that_fit(_TOKENS)
    answers = await subject.server.client.complete(prompts, count)

    async def compare() -> Finding:
        ties = await count_near_ties(subject.offline, prompts, answers, subject.args)
        total = len(prompts) * count
        detail = f"{total} greedy tokens agree with the offline Engine, with {ties} near ties"
        return passed(detail, tokens=total, near_ties=ties)

    return compare


async def grammar(subject: Subject) -> Finding:
    subject.require_generation()
    if subject.args.get("grammar_backend") == "none" or subject.args.get("skip_tokenizer_init"):
        raise DoesNotApplyError("the flags turn grammars off")
    client, count = subject.server.client, subject.tokens_that_fit(_TOKENS)
    # The request without one puts both kinds of row into one batch.
    constraints = ({"regex": _PATTERN}, {"json_schema": json.dumps(_SCHEMA)}, None)
    room = asyncio.Semaphore(subject.most_at_once)

    async def ask(constraint: dict[str, str] | None) -> list[int]:
        async with room:
            answer = await client.stream(subject.texts[0], count, constraint=constraint)
        return [token for token in answer.tokens if token not in subject.model.eos_token_ids]

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(ask(constraint)) for constraint in constraints]
    matched, colour, _ = await subject.offline.decode([task.result() for task in tasks])
    if not re.fullmatch(_PATTERN, matched):
        raise CheckError("an answer does not match its regular expression")
    if colour.strip() not in map(json.dumps, _COLOURS):
        raise CheckError("an answer does not follow its JSON schema")
    return passed("the answers follow a regular expression and a JSON schema")


async def logprobs(subject: Subject) -> Comparison:
    subject.require_generation()
    prompts, count = subject.prompts, subject.tokens_that_fit(_SCORED_TOKENS)
    answers = await subject.server.client.complete(prompts, count, scored=True)
    for prompt, answer in zip(prompts, answers, strict=True):
        _check_by_itself(prompt, answer)

    async def compare() -> Finding:
        tolerance = await tolerance_of(subject.offline, prompts, subject.args)
        expected = await subject.offline.complete(prompts, count, scored=True)
        differences = [
            difference
            for pair in zip(answers, expected, strict=True)
            for difference in logprob_differences(*pair)
        ]
        largest = max(differences)
        return Finding(
            "passed" if largest <= tolerance else "failed",
            f"{len(differences)} logprobs are within {largest:.3f} of the offline Engine's, "
            f"and arithmetic explains {tolerance:.3f}",
            {"largest_difference": largest, "tolerance": tolerance},
        )

    return compare


def _check_by_itself(prompt: list[int], answer: Answer) -> None:
    lengths = (len(answer.logprobs), len(answer.likeliest), len(answer.prompt_logprobs))
    if lengths != (len(answer.tokens), len(answer.tokens), len(prompt) - 1):
        raise CheckError("an answer does not have one logprob for each token")
    if not all(map(math.isfinite, answer.logprobs + answer.prompt_logprobs)):
        raise CheckError("a logprob is not finite")
    for token, value, top in zip(answer.tokens, answer.logprobs, answer.likeliest, strict=True):
        if not math.isclose(top.get(token, math.inf), value, abs_tol=1e-3):
            raise CheckError("a token's logprob is not the one among its top logprobs")
