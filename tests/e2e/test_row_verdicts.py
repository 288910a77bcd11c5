"""The sampling guard's arithmetic, by a CPU's route and by the one that other devices take."""

import math

import pytest
import torch

from smg_grpc_servicer.sglang.patches.sampling_guard import _Verdict, _verdicts_on


class OnAnotherDevice(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("kind", [torch.Tensor, OnAnotherDevice])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_row_gets_its_own_verdict(kind, dtype):
    limits = torch.finfo(dtype)
    cases = [
        # A row's usual value, its one other value, and the verdict.
        (0, 1, _Verdict.FINE),
        (0, 2, _Verdict.FINE),
        (limits.min, limits.max, _Verdict.FINE),
        (-math.inf, limits.min, _Verdict.FINE),
        (-math.inf, -math.inf, _Verdict.NO_TOKEN_LEFT),
        (0, math.inf, _Verdict.NOT_FINITE),
        (0, math.nan, _Verdict.NOT_FINITE),
        (-math.inf, math.nan, _Verdict.NOT_FINITE),
    ]
    rows = [[usual] * 500 + [other] + [usual] * 500 for usual, other, _ in cases]
    logits = torch.tensor(rows, dtype=dtype).as_subclass(kind)
    assert _verdicts_on(logits).tolist() == [verdict for *_, verdict in cases]
