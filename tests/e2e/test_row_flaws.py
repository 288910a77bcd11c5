"""The sampling guard's arithmetic, by a CPU's route and by the one that other devices take."""

import math

import pytest
import torch

from smg_grpc_servicer.sglang.patches.row_flaws import Flaw, flaws_of_greedy_choices, flaws_on


class OnAnotherDevice(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("kind", [torch.Tensor, OnAnotherDevice])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_row_gets_its_own_flaw(kind, dtype):
    limits = torch.finfo(dtype)
    cases = [
        # A row's usual value, its one other value, and the flaw.
        (0, 1, Flaw.FINE),
        (0, 2, Flaw.FINE),
        (limits.min, limits.max, Flaw.FINE),
        (-math.inf, limits.min, Flaw.FINE),
        (-math.inf, -math.inf, Flaw.NO_TOKEN_LEFT),
        (0, math.inf, Flaw.NOT_FINITE),
        (0, math.nan, Flaw.NOT_FINITE),
        (-math.inf, math.nan, Flaw.NOT_FINITE),
    ]
    rows = [[usual] * 500 + [other] + [usual] * 500 for usual, other, _ in cases]
    logits = torch.tensor(rows, dtype=dtype).as_subclass(kind)
    expected = [flaw for *_, flaw in cases]
    assert flaws_on(logits).tolist() == expected
    assert flaws_of_greedy_choices(logits, logits.argmax(dim=-1)).tolist() == expected
