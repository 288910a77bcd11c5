import subprocess
import sys

import psutil

from tests.support.docs import example
from tests.support.models import decode, distilgpt2, encode, greedy_reference, reference_model


def test_status_gives_the_pid_that_the_tutorial_signals(server):
    pid = int(server.command_line("status", "--pids", "scheduler").stdout)
    assert psutil.Process(pid).name().startswith("sglang::sched")
    none = server.command_line("status", "--pids", "controller")
    assert (none.returncode, none.stdout, "has no controller" in none.stderr) == (1, "", True)


def test_the_python_client_of_the_docs(server):
    code = example("docs/api.md", "import grpc").replace("127.0.0.1:30000", server.address)
    assert len(code.splitlines()) <= 15
    expected = greedy_reference(reference_model(distilgpt2()), encode("The meaning of life is"), 8)
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == decode(expected)
