"""The docs' commands, pasted as a reader would. They take the default ports."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.models import retrained, tiny_llama
from tests.support.server import ROOT
from tests.support.waiting import POLL_OF_A_START, wait_until

# So that a pipeline fails with any of its commands.
SHELL = ("bash", "-e", "-o", "pipefail", "-c")
# A shell's background job ignores Ctrl-C, and so would all that these tests start from one.
AT_A_TERMINAL = ("env", "--default-signal=INT")


def blocks(page):
    return re.findall(r"^```sh\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@contextlib.contextmanager
def first_terminal(command, log, awaited="a standby is ready"):
    def has_said_it():
        assert terminal.poll() is None, log.read_text()
        return awaited in log.read_text()

    # As in a fresh shell, with none of the tests' shortcuts and none of make's own variables.
    shortcuts = ("SGLANG", "SMG_", "OMP_", "MAKE", "MFLAGS", "ARGS")
    env = {name: value for name, value in os.environ.items() if not name.startswith(shortcuts)}
    with log.open("w") as output:
        terminal = subprocess.Popen(
            [*AT_A_TERMINAL, *SHELL, command],
            stdout=output,
            stderr=output,
            cwd=ROOT,
            env=env,
            process_group=0,
        )
    try:
        wait_until(has_said_it, 300, slowest_poll=POLL_OF_A_START)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(terminal.pid, signal.SIGINT)
        terminal.wait(90)


def paste(commands):
    return subprocess.check_output([*SHELL, "".join(commands)], cwd=ROOT, text=True, timeout=300)


def test_the_selftests_page(tmp_path):
    for command in blocks("docs/selftest.md"):
        assert "Every check passed." in paste(
            [f"{command.strip()} --report {tmp_path}/report.json"]
        )


def test_the_readme(tmp_path):
    serve, calls, _own_model, kill, _move = blocks("README.md")
    with first_terminal(serve, tmp_path / "log"):
        assert "smg_servicer_phase" in paste([calls])
        disturbed = paste([kill])
        assert "requests_resumed_total 1.0" in paste(["curl -s 127.0.0.1:30001/metrics"])
        assert disturbed == paste([kill.replace("kill -KILL $scheduler;", "")])


def test_the_readmes_fleet(tmp_path):
    move, log = blocks("README.md")[-1], tmp_path / "log"
    body = '{"model": "distilbert/distilgpt2", "prompt": "Hello", "max_tokens": 4}'
    ask = f"curl -sf 127.0.0.1:8000/v1/completions -H 'Content-Type: application/json' -d '{body}'"
    with first_terminal("make fleet", log, "the fleet is ready"):
        assert paste([move.replace("kill -KILL $replica;", "")]) == paste([move])
        assert 'moved_total{cause="lost"} 1.0' in paste(["curl -s 127.0.0.1:29002/metrics"])
        assert '"completion_tokens":4' in paste([ask])
        wait_until(lambda: log.read_text().count("the fleet is ready") == 2, 300)


def test_the_tutorial(tmp_path):
    serve, *steps = blocks("docs/tutorial.md")
    with first_terminal(serve, tmp_path / "log"):
        printed = paste(steps)
    assert "stalled" in printed
    assert "the same story" in printed
    assert "requests_resumed_total 1.0" in printed


def filled(commands, placeholders):
    """With the environment activated, as the pages for operators take it to be."""
    for placeholder, value in placeholders.items():
        assert placeholder in commands
        commands = commands.replace(placeholder, str(value))
    return f'PATH="{Path(sys.executable).parent}:$PATH"\n{commands}'


def test_the_pages_for_operators(tmp_path):
    model, traces = tiny_llama(), tmp_path / "traces"
    serve = f"SGLANG_TORCH_PROFILER_DIR={traces} smg-servicer serve {model} --enable-lora"
    serve += " --max-lora-rank 8 --lora-target-modules o_proj --open-admin on"
    cordon, update, adapters, profile = blocks("docs/operating.md")
    router, relabel, _register = blocks("docs/router.md")
    [attach], [statuses] = blocks("docs/workers.md"), blocks("docs/health.md")

    def run(commands, **placeholders):
        return paste([filled(commands, placeholders)])

    def workers():
        return json.loads(run("curl -sf 127.0.0.1:8000/workers"))["workers"]

    with first_terminal(filled(serve, {}), tmp_path / "log"):
        # The one that watches never ends.
        assert "readiness" in run(re.sub(r".*--watch.*\n", "", statuses))
        run(cordon + blocks("docs/logs.md")[0])
        run(adapters, **{"/adapters/support-v2": f"{model}/adapter"})
        run(profile + "smg-servicer generate --max-tokens 30 Hello")
        wait_until(lambda: list(traces.glob("slow-decode/*")))
        assert 'method="Generate"' in (tmp_path / "log").read_text()

        pid = "$(smg-servicer status --pids supervisor)"
        with first_terminal(filled(attach, {"PID": pid}), tmp_path / "attached", ""):
            wait_until(lambda: len(run("smg-servicer status --pids worker").split()) == 2, 60)

        on_loopback = f"--model-path {model} --host 127.0.0.1 --prometheus-host 127.0.0.1"
        start = filled(router, {"--model-path M": on_loopback})
        with first_terminal(start, tmp_path / "router", ""):
            run("until curl -sf -o /dev/null 127.0.0.1:8000/readiness; do sleep 1; done")
            run(update, **{"/checkpoints/step-200": retrained(model, tmp_path / "step-200")})
            run(relabel, ROUTER="127.0.0.1:8000", ID=workers()[0]["id"])
            wait_until(lambda: workers()[0]["labels"]["weight_version"] == "200")
