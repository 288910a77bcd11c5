"""The check of a checkpoint, by the loaders of families and formats that no CPU can serve.

Each model is built as SGLang builds it, as one rank of a group whose others do not exist.
"""

import json
import math
import os
import subprocess
import sys

import pytest
import torch

from smg_grpc_servicer.sglang.finite_weights import not_finite
from tests.support.server import ROOT


def verdicts(tmp_path, *arguments):
    command = [sys.executable, "-m", "tests.support.lone_rank", tmp_path, *arguments]
    env = os.environ | {"SGLANG_PLATFORM": "smg_cpu", "SGLANG_DISABLED_MODEL_ARCHS": ""}
    run = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env)
    assert run.returncode == 0, run.stderr[-4000:]
    assert "cannot be rehearsed" not in run.stderr
    return json.loads((tmp_path / "verdicts.json").read_text())


@pytest.mark.parametrize("flags", [(), ("--tp-size", "2", "--ep-size", "2")], ids=["alone", "ep"])
def test_every_tensor_is_missed_and_measured(tmp_path, flags):
    for family, found in verdicts(tmp_path, *flags).items():
        assert found["good"] == dict.fromkeys(found["good"], ""), family
        assert [name for name, cause in found["bad"].items() if not cause] == [], family
        assert found["is_untouched"], family


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_one_bad_number_in_one_expert_is_found(dtype):
    experts, bias = torch.ones(4, 8, 8), torch.tensor([0, -math.inf])
    model = torch.nn.ParameterDict({"bias": bias, "experts": experts.to(dtype)})
    assert not_finite(model) == set()
    experts[3, 7, 7] = math.nan
    model["experts"] = experts.to(dtype)
    assert not_finite(model) == {"experts"}
