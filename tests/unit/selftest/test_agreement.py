import pytest

from smg_grpc_servicer.ipc.offline import Answer
from smg_grpc_servicer.selftest.agreement import count_near_ties, tolerance_of
from smg_grpc_servicer.selftest.findings import CheckError

PROMPTS = [[10], [50]]
BFLOAT16, FLOAT32 = {"dtype": "bfloat16"}, {"dtype": "float32"}


class Counting:
    """Prefers the next number. The one after is `gap` behind, and a batch adds `noise`."""

    def __init__(self, gap, noise=0.0):
        self.gap, self.noise = gap, noise

    async def complete(self, prompts, count, *, scored=False):
        best = -1 - (self.noise if len(prompts) > 1 else 0)
        return [
            Answer(
                tokens := list(range(prompt[-1] + 1, prompt[-1] + 1 + count)),
                [best] * count,
                [{token: best, token + 1: best - self.gap} for token in tokens],
            )
            for prompt in prompts
        ]


async def ties(reference, second, args=BFLOAT16):
    answers = [Answer([11, 12, 13, 14]), Answer(second)]
    return await count_near_ties(reference, PROMPTS, answers, args)


async def test_equal_answers_have_no_ties():
    assert await ties(Counting(5), [51, 52, 53, 54]) == 0


async def test_near_ties_pass_also_as_the_last_token():
    assert await ties(Counting(0.125), [51, 53, 54, 56]) == 2


async def test_a_wrong_token_after_a_near_tie_is_found():
    with pytest.raises(CheckError, match="token 4 of answer 2 is not among"):
        await ties(Counting(0.125), [52, 53, 54, 7])


@pytest.mark.parametrize(("gap", "args"), [(0.5, BFLOAT16), (0.125, FLOAT32)])
async def test_a_second_choice_that_is_no_tie_fails(gap, args):
    with pytest.raises(CheckError, match=f"token 2 of answer 2 has a logprob {gap:.2f} below"):
        await ties(Counting(gap), [51, 53, 54, 55], args)


async def test_the_tolerance_follows_the_references_own_noise_up_to_a_limit():
    assert await ties(Counting(0.5, noise=0.2), [51, 53, 54, 55]) == 1
    assert await tolerance_of(Counting(0.5, noise=30), PROMPTS, BFLOAT16) == 1.5
