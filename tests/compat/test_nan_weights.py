import shutil

from safetensors.torch import load_file, save_file

from tests.e2e.test_failed_starts import error_of
from tests.support.models import tiny_gpt2


def test_weights_that_hold_nan_fail_the_warm_up(tmp_path):
    broken = shutil.copytree(tiny_gpt2(), tmp_path / "model")
    weights = {name: each.clone() for name, each in load_file(broken / "model.safetensors").items()}
    weights["transformer.ln_f.bias"][0] = float("nan")
    save_file(weights, broken / "model.safetensors", {"format": "pt"})
    error, log = error_of(tmp_path, "--model-path", broken)
    assert error == "error: warm-up failed: the model's logits are not finite"
    assert "INFO serving" not in log
