"""One real distilgpt2 server for this whole folder, since a start takes most of a minute."""

import json

import pytest

from tests.support.fair_time import fair_time
from tests.support.faults import FaultyServer
from tests.support.models import distilgpt2
from tests.support.server import CLI
from tests.support.traces import SpanCollector
from tests.support.waiting import wait_until

STALL = 2.0
SECRET = "hunter2-hunter2"


@pytest.fixture(scope="package")
def collector():
    collector = SpanCollector()
    yield collector
    collector.server.stop(None)


@pytest.fixture(scope="package")
def server(tmp_path_factory, collector):
    directory = tmp_path_factory.mktemp("single")
    kv_events = {"publisher": "zmq", "endpoint": f"ipc://{directory}/kv"}
    flags = [
        *("--model-path", distilgpt2(), "--served-model-name", "distilgpt2"),
        *("--stall-timeout", STALL, "--chunked-prefill-size", 8, "--max-queued-requests", 40),
        *("--enable-metrics", "--enable-return-hidden-states", "--admin-api-key", SECRET),
        *("--kv-events-config", json.dumps(kv_events), "--reasoning-parser", "deepseek-r1"),
        *("--enable-trace", "--otlp-traces-endpoint", collector.address),
        *("--warmup-features", "on", "--gc-threshold", 900, "--log-level-http", "error"),
        *("--model-loader-extra-config", json.dumps({"num_threads": 2})),
    ]
    # A hard limit, which SGLang cannot raise, so that deep grammars test our own stack size.
    command = ("sh", "-c", 'ulimit -s 8192 && exec "$@"', "sh", *CLI, "serve")
    # Without a C++ compiler, which SGLang's penalties would need.
    env = {"CXX": "/nonexistent", "SMG_PAIRING_PROTOCOL": "v1", "SMG_SGLANG_SERVICER_IMPL": "rust"}
    env["SGLANG_TORCH_PROFILER_DIR"] = str(tmp_path_factory.getbasetemp())
    began = fair_time()
    with FaultyServer(directory, *flags, command=command, env=env) as server:
        wait_until(lambda: server.check("liveness") and server.check("liveness", server.address))
        server.scrape()
        server.ports_opened_after = fair_time() - began
        server.phase_when_ports_opened = server.status().phase
        server.admin_key = [("authorization", f"Bearer {SECRET}")]
        yield server.wait_ready()


@pytest.fixture(autouse=True)
def _starts_and_ends_ready(server):
    server.wait_ready(30)
    yield
    server.wait_ready(30)
