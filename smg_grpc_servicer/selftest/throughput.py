"""The check of how much of the engine's own speed reaches a client."""

from collections.abc import Awaitable, Callable

from smg_grpc_servicer.selftest.findings import Comparison, Finding
from smg_grpc_servicer.selftest.subject import Subject

_LEAST_SHARE = 0.5
# Requests at once, and tokens for each.
_ON_A_CPU, _ON_AN_ACCELERATOR = (16, 16), (256, 128)
_PROMPT_TOKENS = 16
_ROUNDS = 4


async def throughput(subject: Subject) -> Comparison:
    subject.require_generation()
    streams, count = _ON_A_CPU if subject.args["device"] == "cpu" else _ON_AN_ACCELERATOR
    streams, count = min(streams, subject.most_at_once), subject.tokens_that_fit(count)
    rounds = [
        subject.new_prompts(streams, _PROMPT_TOKENS, f"throughput {number}")
        for number in range(_ROUNDS)
    ]

    async def tokens_a_second(time: Callable[[list[list[int]], int], Awaitable[float]]) -> float:
        # The quickest round, since a kernel's compile or a busy neighbour slows only some.
        return streams * count / min([await time(prompts, count) for prompts in rounds])

    await subject.server.wait_for_standby()
    ours = await tokens_a_second(subject.server.client.time)

    async def compare() -> Finding:
        theirs = await tokens_a_second(subject.offline.time)
        return Finding(
            "passed" if ours >= _LEAST_SHARE * theirs else "failed",
            f"{ours:.0f} tokens/s in {streams} streams, which is {ours / theirs:.2f} of the "
            f"offline Engine's. The least to pass is {_LEAST_SHARE}",
            {"streams": streams, "tokens_per_second": ours, "offline_tokens_per_second": theirs},
        )

    return compare
