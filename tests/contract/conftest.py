import contextlib

import pytest

from tests.scripted.server import ScriptedServer

STALL = 1.0
HANG = 3.0
SHORT_TIMEOUTS = ("--stall-timeout", STALL, "--hang-timeout", HANG)


@pytest.fixture
def start(tmp_path):
    """Starts scripted servers, and ends them after the test."""
    with contextlib.ExitStack() as running:

        def start(*flags, ready=True, **options):
            server = running.enter_context(ScriptedServer(tmp_path, *flags, **options))
            return server.wait_ready(30) if ready else server

        yield start
