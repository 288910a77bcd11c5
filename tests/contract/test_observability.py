"""What a server tells afterwards: its history, its request log, and series that stay true."""

import gzip
import json
import os
import re
import signal
import time
import urllib.request

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from smg_grpc_proto.generated import common_pb2 as common

from smg_grpc_servicer.ipc import calls
from smg_grpc_servicer.proto import status_pb2, status_pb2_grpc
from tests.contract.conftest import NO_RESTARTS, STALL
from tests.contract.test_recovery import SLOW, begun
from tests.support.calls import failure
from tests.support.fair_time import stretched
from tests.support.readers import Reader
from tests.support.server import run_cli
from tests.support.waiting import holds_for, wait_until


def test_a_freeze_that_has_passed_has_left_its_time_length_and_cause(start):
    server = start("--stall-timeout", STALL, ranks=2, script=SLOW)
    assert server.metric("scheduler_stalls_total") == 0
    for count in (1, 2):
        with server.frozen("scheduler", 1):
            frozen_at = time.time()
            wait_until(lambda: server.states()[1] == "stalled")
            holds_for(lambda: server.history("rank")[-1].ongoing, STALL)
        lasted = time.time() - frozen_at
        server.wait_ready(5)
        assert server.metric("scheduler_stalls_total", dp_rank=1) == count
    shown = json.loads(run_cli("status", "--json", server.address).stdout)["history"][-1]
    assert (shown["summary"], shown["ongoing"]) == ("rank 1 stalled", False)
    assert "its loop has been silent" in shown["reason"]
    assert shown["time_seconds"] == pytest.approx(frozen_at, abs=stretched(0.6))
    assert shown["duration_seconds"] == pytest.approx(lasted, abs=stretched(1))
    assert 2 * STALL <= server.metric("scheduler_stalled_seconds_total", dp_rank=1) < 2 * lasted
    assert server.metric("scheduler_stalls_total", dp_rank=0) == 0
    assert run_cli("status", server.health_address).stdout.count("rank 1 stalled") == 2
    wait_until(lambda: "stack of scheduler dp1" in server.log)
    assert server.log.count("stack of scheduler") == 1


def test_the_history_has_phases_calls_restarts_and_worker_deaths_and_is_bounded(start):
    server = start("--engine-restarts", 1, script={"control_fails": True})
    assert not server.stub.FlushCache(common.FlushCacheRequest()).success
    os.kill(server.pids("worker")[0], signal.SIGKILL)
    wait_until(lambda: server.history("worker"))
    server.wait_ready(15).kill()
    events = server.wait_ready(15).history()
    assert [event.summary for event in events if event.kind == "phase"] == [
        *("loading", "warming", "serving", "recovering", "serving")
    ]
    assert [event.ongoing for event in events].count(True) == 1
    told = {event.kind: f"{event.summary}: {event.reason}" for event in events}
    assert told["control"].startswith("FlushCache: failed: ")
    assert "SIGKILL" in told["worker"]
    assert told["restart"].startswith("engine restart (crash): scheduler dp0")
    for _ in range(500):
        server.admin(calls.Uncordon())
    stub = status_pb2_grpc.StatusStub(server.connect())
    summaries = [each.summary for each in stub.GetHistory(status_pb2.GetHistoryRequest()).events]
    assert summaries == ["uncordon"] * 500


def test_queues_are_true_while_a_rank_is_frozen_and_the_last_line_counts_the_lost(start):
    server = start(*NO_RESTARTS, ranks=2, script=SLOW)
    readers = [begun(server, tokens=5000, data_parallel_rank=0)]
    began = time.monotonic()
    with server.frozen("scheduler", 1):
        readers += [Reader(server.stream(data_parallel_rank=1)) for _ in range(5)]
        wait_until(lambda: server.metric("scheduler_queued_requests", dp_rank=1) == 5)
        assert server.metric("scheduler_queued_requests", dp_rank=0) == 0
        assert server.metric("scheduler_running_requests") == 1
        wait_until(lambda: server.status().ranks[1].load.waiting_requests == 5)
        waited, status = time.monotonic() - began, server.status()
        assert status.requests_in_flight == 6
        assert status.oldest_request_age_seconds == pytest.approx(waited, abs=stretched(0.6))
        assert "in flight: 6, the oldest for" in run_cli("status", server.health_address).stdout
        os.kill(server.pids("scheduler")[1], signal.SIGKILL)
    assert server.wait_exit() == 1
    assert [reader.status() for reader in readers] == ["UNAVAILABLE"] * 6
    last = r"\[[-\d]+ [:\d]+ supervisor\] requests lost: 6; error: scheduler dp1 .* SIGKILL"
    assert re.fullmatch(last, server.log.splitlines()[-1])


def test_each_request_gets_one_line_and_no_prompt_unless_the_level_asks(start):
    server = start("--log-requests", "--log-level", "error", ranks=2, script=SLOW)

    def last_line(count):
        wait_until(lambda: server.log.count("\n") == count)
        return server.log.splitlines()[-1]

    server.generate([987, 654], request_id="mine\nERROR forged", data_parallel_rank=1)
    line = last_line(1)
    assert 'request_id="mine\\nERROR forged" method="Generate" status="OK"' in line
    assert f'scheduler_id="{server.client_requests()[0]["rid"]}" dp_rank=1 prompt_tokens=2' in line
    assert 'completion_tokens=4 finish_reason="length" first_token_seconds=0.' in line
    assert "987,654" not in line

    server.admin(calls.SetLogLevel(log_requests_format="json"))
    assert failure(server.stream, [], request_id="empty")[0] == "INVALID_ARGUMENT"
    assert json.loads(last_line(2))["status"] == "INVALID_ARGUMENT"
    server.admin(calls.SetLogLevel(log_requests_level=2))
    begun(server, [987] * 3000, 5000, sampling={"n": 2}).call.cancel()
    fields = json.loads(last_line(3))
    assert (fields["status"], len(fields["scheduler_id"])) == ("CANCELLED", 2)
    assert fields["input_ids"] == [987] * 1024 + ["..."] + [987] * 1024
    assert fields["sampling"]["max_new_tokens"] == 5000
    assert server.command_line("log-level", "info", "--no-log-requests").returncode == 0
    server.generate(request_id="unlogged")
    server.admin(calls.Uncordon())
    wait_until(lambda: "admin call: uncordon" in server.log)
    assert "unlogged" not in server.log


def test_sglangs_front_end_series_and_the_scrapes_formats(start):
    server = start("--enable-metrics", "--workers", 2)
    assert server.metric("sglang:num_requests_total", model_name="scripted") == 0
    server.generate([1, 2, 3], 5, sampling={"n": 2})
    server.generate([1, 2], 7, stream=False)
    wait_until(lambda: server.metric("sglang:num_requests_total") == 3)
    for name, streamed, whole in [
        ("prompt_tokens_total", 6, 2),
        ("generation_tokens_total", 10, 7),
        ("time_to_first_token_seconds_count", 2, 1),
        ("e2e_request_latency_seconds_count", 2, 1),
    ]:
        found = [server.metric(f"sglang:{name}", is_streaming=each) for each in ("true", "false")]
        assert found == [streamed, whole]
    assert server.metric("sglang:inter_token_latency_seconds_bucket", le="8.0") == 2 * 4 + 6

    headers = {"Accept": "application/openmetrics-text; version=1.0.0", "Accept-Encoding": "gzip"}
    request = urllib.request.Request(f"{server.metrics_url}/metrics?name[]=x", headers=headers)
    with urllib.request.urlopen(request, timeout=5) as response:
        families = text_string_to_metric_families(gzip.decompress(response.read()).decode())
    assert {"sglang:prompt_tokens", "smg_servicer_scheduler_stalls"} <= {f.name for f in families}
