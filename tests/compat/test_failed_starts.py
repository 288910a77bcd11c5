"""A start that cannot succeed gives one clear line, a non-zero exit, and leaves nothing."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.models import tiny_gpt2
from tests.support.server import Server, files_of, is_running
from tests.support.waiting import POLL_OF_A_START, wait_until

pytestmark = pytest.mark.patient


def error_of(tmp_path, *flags, **options):
    with Server(tmp_path, *flags, **options) as server:
        instance_id, family = server.status().instance_id, set()

        def has_exited():
            if server.process.poll() is None:
                family.update(server.family())
            return server.process.poll() is not None

        wait_until(has_exited, 200, slowest_poll=POLL_OF_A_START)
        assert server.process.returncode == 1
        assert not any(map(is_running, family))
        assert files_of(instance_id) == []
        (error,) = (line for line in server.log.splitlines() if line.startswith("error: "))
        assert server.log.endswith(error + "\n")
        return error, server.log


def test_a_folder_with_no_model(tmp_path):
    error, log = error_of(tmp_path, "--model-path", tmp_path)
    assert f"cannot start with model {tmp_path}" in error
    assert "Traceback" not in log


def test_a_scheduler_that_crashes_while_loading(tmp_path):
    broken = shutil.copytree(tiny_gpt2(), tmp_path / "model")
    (broken / "model.safetensors").unlink()
    error, log = error_of(tmp_path, "--model-path", broken)
    assert error.startswith("error: scheduler dp0 tp0 pp0 crashed: ")
    assert "weights" in error
    assert "Scheduler hit an exception: Traceback" in log


@pytest.mark.parametrize("version", ["0.4.0", "9.0.0"])
def test_an_sglang_that_lacks_what_we_need(tmp_path, version):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang" / "__init__.py").touch()
    (tmp_path / f"sglang-{version}.dist-info").mkdir()
    (tmp_path / f"sglang-{version}.dist-info" / "METADATA").write_text(
        f"Name: sglang\nVersion: {version}\n"
    )
    flags = ("--model-path", tmp_path, "--device", "cpu")
    error, log = error_of(tmp_path, *flags, env={"PYTHONPATH": str(tmp_path)})
    assert f"SGLang {version} is not supported (ImportError: no resolving_view in" in error
    assert f"WARNING SGLang {version} is untested" in log
    assert "Traceback" not in log


def test_weights_that_hold_nan_fail_the_warm_up(tmp_path):
    broken = shutil.copytree(tiny_gpt2(), tmp_path / "model")
    weights = {name: each.clone() for name, each in load_file(broken / "model.safetensors").items()}
    weights["transformer.ln_f.bias"][0] = float("nan")
    save_file(weights, broken / "model.safetensors", {"format": "pt"})
    error, log = error_of(tmp_path, "--model-path", broken)
    assert error == "error: warm-up failed: the model's logits are not finite"
    assert "INFO serving" not in log
