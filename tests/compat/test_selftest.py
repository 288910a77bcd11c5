"""`smg-servicer selftest`, as an operator runs it."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from smg_grpc_servicer.selftest.run import CHECKS
from smg_grpc_servicer.selftest.subject import TEXTS
from tests.support.faults import PLUGINS
from tests.support.models import distilgpt2, lively_gpt2, tiny_bert, tiny_llama
from tests.support.server import CLI, is_running, run_cli
from tests.support.waiting import POLL_OF_A_START, wait_until

KEY = "hunter2-hunter2"


def files():
    return {*Path("/dev/shm").iterdir(), *Path("/tmp").glob("smg-servicer-*")}


def selftest(folder, model, *flags, faults=None, interrupt=None):
    """`interrupt` is a signal, and the progress line at which to send it."""
    env, before, family = dict(os.environ), files(), set()
    if faults:
        (folder / "faults").write_text(json.dumps(faults | {"spares_offline_engines": True}))
        env |= {"PYTHONPATH": str(PLUGINS / "faults"), "FAULTS": str(folder / "faults")}
    command = ["env", "--default-signal=INT", *CLI, "selftest", "--model-path", model, *flags]
    progress = folder / "progress"

    def is_over(line=None):
        with contextlib.suppress(psutil.NoSuchProcess):
            family.update(psutil.Process(process.pid).children(recursive=True))
        return process.poll() is not None or (line and line in progress.read_text())

    with progress.open("w") as stderr:
        options = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True}
        process = subprocess.Popen(list(map(str, command)), cwd=folder, env=env, **options)
    try:
        if interrupt:
            wait_until(lambda: is_over(interrupt[1]), 400, slowest_poll=POLL_OF_A_START)
            process.send_signal(interrupt[0])
        wait_until(is_over, 400, slowest_poll=POLL_OF_A_START)
    finally:
        process.kill()
        print(progress.read_text(), table := process.communicate()[0])

    def is_all_gone():
        return not any(map(is_running, family)) and files() <= before

    assert is_all_gone() or process.returncode == -signal.SIGKILL, files() - before
    wait_until(is_all_gone, 40)
    text = (folder / "selftest.json").read_text()
    checks = json.loads(text)["checks"] if text else {}
    return SimpleNamespace(
        code=process.returncode,
        table=table,
        progress=progress.read_text(),
        text=text,
        checks=checks,
        results={name: each["result"] for name, each in checks.items()},
    )


def test_every_check_passes_on_distilgpt2(tmp_path):
    run = selftest(tmp_path, distilgpt2(), "--stall-timeout", 4, "--api-key", KEY)
    assert (run.code, run.results) == (0, dict.fromkeys(("start", *CHECKS), "passed"))
    for name in CHECKS:
        assert f"{name}: passed" in run.progress
        assert name in run.table
    assert "--hang-timeout" in run.table
    assert [each for each in (KEY, *TEXTS) if each in run.text] == []
    assert json.loads(run.text)["server_args"]["device"] == "cpu"


@pytest.mark.long
@pytest.mark.parametrize(
    ("faults", "only", "failed", "words"),
    [
        ({"nan": True}, "tokens,memory", ["start", "tokens"], "not finite"),
        ({"wrong_token_every": 20}, "tokens,prefill", ["tokens"], "of answer 1"),
        ({"step_time": 0.15}, "tokens,throughput", ["throughput"], "The least to pass is 0.5"),
    ],
    ids=["nan", "wrong token", "slow step"],
)
def test_a_fault_fails_its_check_by_name_and_hides_no_other(tmp_path, faults, only, failed, words):
    run = selftest(tmp_path, distilgpt2(), "--only", only, faults=faults)
    expected = dict.fromkeys(("start", *only.split(",")), "passed")
    assert (run.code, run.results) == (1, expected | dict.fromkeys(failed, "failed"))
    assert f"Failed: {', '.join(failed)}." in run.table
    assert words in run.checks[failed[-1]]["detail"]


@pytest.mark.long
def test_an_embedding_model_gets_the_checks_that_apply(tmp_path):
    run = selftest(tmp_path, tiny_bert(), "--is-embedding", "--stall-timeout", 2)
    applying = dict.fromkeys(("start", "prefill", "freeze", "kill", "memory"), "passed")
    assert (run.code, run.results) == (0, dict.fromkeys(CHECKS, "does not apply") | applying)


@pytest.mark.long
def test_every_check_passes_in_16_bits_on_two_ranks(tmp_path):
    flags = ("--dtype", "bfloat16", "--dp-size", 2, "--stall-timeout", 4)
    run = selftest(tmp_path, tiny_llama(), *flags)
    assert (run.code, run.results) == (0, dict.fromkeys(("start", *CHECKS), "passed"))


@pytest.mark.long
def test_the_offline_engine_starts_with_an_adapter_too(tmp_path):
    flags = ("--lora-paths", f"first={tiny_llama()}/adapter", "--only", "tokens")
    run = selftest(tmp_path, tiny_llama(), *flags)
    assert (run.code, run.results) == (0, {"start": "passed", "tokens": "passed"})


@pytest.mark.long
@pytest.mark.parametrize(
    ("number", "line", "code"),
    [(signal.SIGINT, "freeze ...", 130), (signal.SIGKILL, "tokens ...", -9)],
    ids=["SIGINT", "SIGKILL"],
)
def test_one_that_is_interrupted_leaves_nothing(tmp_path, number, line, code):
    run = selftest(tmp_path, lively_gpt2(), "--only", "tokens,freeze", interrupt=(number, line))
    assert run.code == code
    assert number == signal.SIGKILL or run.results["freeze"] == "not run"


@pytest.mark.long
def test_a_model_that_does_not_load_is_not_blamed_on_the_server(tmp_path):
    run = selftest(tmp_path, tmp_path, "--only", "tokens")
    assert (run.code, run.results) == (1, {"start": "failed", "tokens": "not run"})
    assert "does not start with these flags either" in run.checks["start"]["detail"]


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (("--only", "token"), 2, "must name some of tokens, grammar"),
        (("--report", "absent/report.json"), 1, "cannot write absent/report.json"),
    ],
)
def test_a_mistake_is_named_before_anything_loads(tmp_path, flags, code, words):
    run = run_cli("selftest", "--model-path", "m", *flags, cwd=tmp_path)
    assert (run.returncode, words in run.stderr) == (code, True), run.stderr
