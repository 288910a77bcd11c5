"""The programs that `make test-deploy` installs, and ways to run them."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from tests.support.server import ROOT

_FOLDERS = ("kubernetes/bin", "prometheus/usr/bin", "linter/node_modules/.bin")


def program(name):
    for folder in _FOLDERS:
        if (path := ROOT / ".tools" / "deploy" / folder / name).exists():
            return str(path)
    pytest.fail(f"{name} is not in .tools/deploy: run these tests with `make test-deploy`")


def attempt(*command, **options):
    command = list(map(str, command))
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}{result.stderr}"
    return result.stdout


@contextlib.contextmanager
def daemon(log_path, *command, **options):
    """Yield a function that fails, with the log, if the process has exited."""
    with Path(log_path).open("w") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)

    def check_running():
        assert process.poll() is None, f"{command[0]} exited:\n{Path(log_path).read_text()[-3000:]}"

    try:
        yield check_running
    finally:
        process.kill()
        process.wait()
