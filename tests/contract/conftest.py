import contextlib

import pytest

from tests.scripted.server import ScriptedServer
from tests.support.relay import Relay
from tests.support.traces import SpanCollector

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


@pytest.fixture
def collector():
    with SpanCollector() as running:
        yield running


@pytest.fixture
def fleet(start, tmp_path):
    """Starts a scripted replica for each shift, which is its weights, and a relay before them."""
    with contextlib.ExitStack() as running:

        def fleet(*relay_flags, shifts=(0, 0), flags=(), step_time=0.02, **options):
            script = {"step_time": step_time}
            replicas = [
                start("--standby", "off", *flags, script=script, shift=shift, ready=False)
                for shift in shifts
            ]
            relay = running.enter_context(Relay(tmp_path, replicas, *relay_flags, **options))
            for server in replicas:
                server.wait_ready(30).wait_weights_id()
            return relay.wait_ready(len(replicas)), *replicas

        yield fleet
