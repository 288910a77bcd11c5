import contextlib

import pytest

from tests.scripted.server import ScriptedServer

STALL = 1.0
HANG = 3.0
SHORT_TIMEOUTS = ("--stall-timeout", STALL, "--hang-timeout", HANG)
NO_RESTARTS = ("--engine-restarts", 0)
OPEN_ADMIN = ("--open-admin", "on")
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]


@pytest.fixture
def start(tmp_path):
    """Starts scripted servers, and ends them after the test."""
    with contextlib.ExitStack() as running:

        def start(*flags, ready=True, **options):
            server = running.enter_context(ScriptedServer(tmp_path, *flags, **options))
            return server.wait_ready(30) if ready else server

        yield start
