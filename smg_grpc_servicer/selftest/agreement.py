"""Whether two greedy answers differ by more than arithmetic explains.

A GPU sums in an order that depends on the batch. So where two tokens are nearly as likely, either
can win, and all later tokens then differ. Such a choice is allowed, and the reference is asked
again from there, so that every token is checked.
"""

from collections.abc import Iterator
from typing import Any, Protocol

from smg_grpc_servicer.ipc.offline import TOP_LOGPROBS, Answer
from smg_grpc_servicer.selftest.findings import CheckError

# In logprobs. 16-bit logits are up to an eighth apart.
_LEAST_IN_FLOAT32, _LEAST_OTHERWISE = 0.02, 0.25
# Or an erratic reference would excuse anything.
_MOST = 1.5
# A few dozen tokens do not show the worst of the reference's own variation.
_MARGIN = 4
_TOKENS_TO_GAUGE = 16


class Reference(Protocol):
    async def complete(
        self, prompts: list[list[int]], count: int, *, scored: bool = False
    ) -> list[Answer]: ...


async def tolerance_of(
    reference: Reference, prompts: list[list[int]], args: dict[str, Any]
) -> float:
    """From how much the reference differs from itself, alone and in a batch."""
    together = await reference.complete(prompts, _TOKENS_TO_GAUGE, scored=True)
    own = 0.0
    for prompt, in_a_batch in zip(prompts[:4], together, strict=False):
        [alone] = await reference.complete([prompt], _TOKENS_TO_GAUGE, scored=True)
        own = max([own, *logprob_differences(alone, in_a_batch)])
    is_exact = args.get("dtype") in ("float", "float32") and not args.get("quantization")
    return min(_MOST, max(_LEAST_IN_FLOAT32 if is_exact else _LEAST_OTHERWISE, _MARGIN * own))


def logprob_differences(one: Answer, other: Answer) -> Iterator[float]:
    """For as long as both have the same tokens."""
    same = _common_length(one.tokens, other.tokens)
    pairs = (
        *zip(one.prompt_logprobs, other.prompt_logprobs, strict=True),
        *zip(one.logprobs[:same], other.logprobs[:same], strict=True),
    )
    return (abs(mine - theirs) for mine, theirs in pairs)


async def count_near_ties(
    reference: Reference, prompts: list[list[int]], answers: list[Answer], args: dict[str, Any]
) -> int:
    """Raises CheckError at a token that the reference would not choose."""
    ties, tolerance = 0, None
    expected = await reference.complete(prompts, len(answers[0].tokens))
    for number, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        tokens, theirs = answer.tokens, expected[number].tokens
        while (at := _common_length(tokens, theirs)) < len(tokens):
            tolerance = tolerance or await tolerance_of(reference, prompts, args)
            [step] = await reference.complete([prompt + tokens[:at]], 1, scored=True)
            likeliest, where = step.likeliest[0], f"token {at + 1} of answer {number + 1}"
            if tokens[at] not in likeliest:
                raise CheckError(f"{where} is not among the reference's likeliest {TOP_LOGPROBS}")
            if (gap := max(likeliest.values()) - likeliest[tokens[at]]) > tolerance:
                raise CheckError(
                    f"{where} has a logprob {gap:.2f} below the reference's choice, "
                    f"and arithmetic explains {tolerance:.2f}"
                )
            ties, theirs = ties + 1, tokens[: at + 1]
            if left := len(tokens) - len(theirs):
                theirs += (await reference.complete([prompt + theirs], left))[0].tokens
    return ties


def _common_length(one: list[int], other: list[int]) -> int:
    pairs = list(zip(one, other, strict=False))
    return next((at for at, (mine, theirs) in enumerate(pairs) if mine != theirs), len(pairs))
