"""Each request counts once, by what its caller got, and the log names those that were hurt."""

import json
import os
import re
import signal
import threading
import uuid

import grpc
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.ipc import calls
from smg_grpc_servicer.outcomes import OUTCOMES
from tests.contract.conftest import NO_RESTARTS, STALL
from tests.contract.test_recovery import SLOW, begun
from tests.support.calls import failure, generate_request, outcome
from tests.support.logs import request_lines
from tests.support.readers import Reader
from tests.support.traces import CALLERS_SPAN_ID, TRACE_ID, TRACEPARENT, attributes_of
from tests.support.waiting import holds_for, wait_until


def outcomes(server):
    counts = {each: server.metric("requests_total", outcome=each) for each in OUTCOMES}
    return {name: count for name, count in counts.items() if count}


def wait_outcomes(server, **expected):
    wait_until(lambda: server.metric("requests_total") >= sum(expected.values()))
    assert outcomes(server) == expected


def named(process, count):
    wait_until(lambda: len(request_lines(process.log)) >= count)
    return {each["request_id"]: each["outcome"] for each in request_lines(process.log)}


def abort(server, request_id):
    server.stub.Abort(pb.AbortRequest(request_id=request_id))


def test_what_callers_chose_is_no_harm_and_what_we_chose_is(start):
    server = start("--max-inflight-requests", 2, script=SLOW)
    server.generate()
    assert failure(server.stream, [], request_id="empty")[0] == "INVALID_ARGUMENT"
    unparsed = server.channel.unary_stream("/sglang.grpc.scheduler.SglangScheduler/Generate")
    assert failure(unparsed, b"\xff")[0] == "INVALID_ARGUMENT"
    begun(server, tokens=5000).call.cancel()
    assert outcome(server.stream(tokens=5000, timeout=0.3)) == "DEADLINE_EXCEEDED"
    reader = begun(server, tokens=5000, request_id="left")
    abort(server, "left")
    assert reader.status() == "OK"
    wait_outcomes(server, ok=1, invalid=2, cancelled=3)
    assert request_lines(server.log) == []

    assert failure(server.stream, request_id="full", sampling={"n": 3})[0] == "RESOURCE_EXHAUSTED"
    reader = begun(server, [987, 654], tokens=5000, request_id="paused")
    server.admin(calls.Pause("abort"))
    assert reader.completes()[0].finish_reason == "abort"
    server.admin(calls.Continue())
    server.script(fail_prefix="r")
    assert failure(server.stream, request_id="broken")[0] == "INTERNAL"
    wait_outcomes(server, ok=1, invalid=2, cancelled=3, refused=1, aborted=1, failed=1)
    assert named(server, 3) == {"full": "refused", "paused": "aborted", "broken": "failed"}
    assert "987,654" not in server.log


def test_those_who_give_up_on_a_frozen_rank_are_abandoned_and_their_wait_is_timed(start):
    server = start("--stall-timeout", STALL, "--latency-buckets", "0.75, 60", ranks=2, script=SLOW)
    late = begun(server, tokens=5000, request_id="late", data_parallel_rank=1)
    with server.frozen("scheduler", 1):
        waiting = server.stream(request_id="waiting", data_parallel_rank=1, timeout=1.5 * STALL)
        assert outcome(waiting) == "DEADLINE_EXCEEDED"
        begun(server, tokens=5000, data_parallel_rank=0).call.cancel()
        wait_outcomes(server, abandoned=1, cancelled=1)
        heard = len(late.responses)
    # As the router does for a client that left in mid-stream.
    wait_until(lambda: len(late.responses) > heard)
    abort(server, "late")
    wait_outcomes(server, abandoned=2, cancelled=1)
    assert named(server, 2) == {"waiting": "abandoned", "late": "abandoned"}
    edges = re.findall(r'first_output_seconds_bucket\{le="(.+)"\} (\d+)', server.scrape())
    assert edges == [("0.75", "2"), ("60.0", "3"), ("+Inf", "3")]


def test_a_killed_workers_requests_are_all_counted_and_named(start):
    server = start(script=SLOW)
    ids = [f"chatcmpl-{number}" for number in range(100)]
    requests = [generate_request(tokens=5000, request_id=f"{each}-{uuid.uuid4()}") for each in ids]
    streams = [server.stub.Generate(each, metadata=[TRACEPARENT]) for each in requests]
    for stream in streams:
        next(stream)
    worker = server.pids("worker")[0]
    # Frozen, the supervisor asks for no report, so only the ledger knows of this one.
    with server.frozen("supervisor"):
        server.generate()
        os.kill(worker, signal.SIGKILL)
    assert set(map(outcome, streams)) == {"UNAVAILABLE"}
    wait_outcomes(server, ok=1, failed=100)
    assert server.metric("rpcs_total", method="Generate", code="UNAVAILABLE") == 100
    named(server, 100)
    lines = request_lines(server.log)
    assert sorted(each["router_id"] for each in lines) == sorted(ids)
    assert {(each["trace_id"], each["error"][-7:]) for each in lines} == {(TRACE_ID, "SIGKILL")}


def scrapes_until_its_exit(server, when_scraped_twice):
    scrapes, period = [], threading.Event()
    while server.process.poll() is None:
        try:
            scrapes.append(server.scrape())
        except OSError:
            break
        if len(scrapes) == 2:
            when_scraped_twice()
        period.wait(2.5)
    return scrapes


def test_a_drains_deadline_is_in_the_last_scrape_and_in_the_log(start):
    server = start("--drain-timeout", 0.5, script=SLOW)
    readers = [begun(server, tokens=5000, request_id=name) for name in "abc"]
    last = scrapes_until_its_exit(server, server.process.terminate)[-1]
    assert (server.wait_exit(), {each.status() for each in readers}) == (0, {"UNAVAILABLE"})
    assert 'requests_total{outcome="failed"} 3.0' in last
    assert 'rpcs_total{code="UNAVAILABLE",method="Generate"} 3.0' in last
    assert named(server, 3) == dict.fromkeys("abc", "failed")
    assert re.search(r"draining: 3 requests in flight, [01] s left", server.log)


def test_a_failed_starts_cause_is_in_the_last_scrape(start):
    server = start(*NO_RESTARTS, ready=False, markers=["loading"])
    wait_until(lambda: server.check("liveness") and server.pids("scheduler"))
    scheduler = server.pids("scheduler")[0]
    last = scrapes_until_its_exit(server, lambda: os.kill(scheduler, signal.SIGKILL))[-1]
    assert re.search(r'failure_info\{cause="scheduler dp0 .*SIGKILL"\} 1', last)
    assert server.wait_exit() == 1


def test_a_restart_shows_in_the_log_the_queues_and_the_span(start, collector):
    flags = ("--otlp-traces-endpoint", collector.address, "--log-requests")
    server = start(*flags, script=SLOW)
    request_id = f"cmpl-7-{uuid.uuid4()}"
    request = generate_request(tokens=60, request_id=request_id)
    reader = Reader(server.stub.Generate(request, metadata=[TRACEPARENT]))
    wait_until(lambda: reader.responses)
    (server.model / "loading").touch()
    server.kill()
    wait_until(lambda: "restart: holding 1 requests" in server.log)
    assert server.metric("scheduler_blocked_requests", waits_for="restart") == 1
    assert server.metric("scheduler_queued_requests") == 0
    server.finish_loading()
    assert reader.status() == "OK"
    wait_outcomes(server, ok=1)

    span = collector.of_request(request_id)
    assert (span.name, span.parent_span_id.hex()) == ("text_completion scripted", CALLERS_SPAN_ID)
    assert [event.name for event in span.events] == ["hold", "continue"]
    assert {
        "smg.router_id": "cmpl-7",
        "gen_ai.request.model": "scripted",
        "gen_ai.usage.input_tokens": 3,
        "gen_ai.usage.output_tokens": 60,
        "gen_ai.response.finish_reasons": ["length"],
    }.items() <= attributes_of(span).items()
    parents = [each["trace"]["traceparent"] for each in server.client_requests()]
    assert parents == [f"00-{TRACE_ID}-{span.span_id.hex()}-01"] * 2
    assert request_lines(server.log)[0]["trace_id"] == TRACE_ID


def test_a_wait_for_a_peer_is_not_in_the_autoscalers_queue(start):
    server = start()
    server.script(waits_on_peer=True)
    readers = [Reader(server.stream()) for _ in range(3)]
    wait_until(lambda: server.metric("scheduler_blocked_requests", waits_for="peer") == 3)
    assert server.metric("scheduler_queued_requests") == 0
    server.script(waits_on_peer=False, admits=False)
    wait_until(lambda: server.metric("scheduler_queued_requests") == len(readers))
    assert server.metric("scheduler_blocked_requests") == 0


def test_lengths_finish_reasons_and_a_first_token_for_every_request(start):
    server = start()
    server.generate([1] * 100, 5, sampling={"n": 2})
    server.generate([1, 2], 70, stream=False)
    wait_outcomes(server, ok=2)
    assert server.metric("time_to_first_output_seconds_count") == 2
    assert server.metric("time_to_first_token_seconds_count") == 2
    for edge in ("0.5", "2.0"):
        assert server.metric("time_to_first_token_seconds_bucket", le=edge) <= 2
    prompts = [server.metric("prompt_length_tokens_bucket", le=le) for le in ("64.0", "128.0")]
    assert (prompts, server.metric("output_length_tokens_sum")) == ([1, 2], 80)
    assert server.metric("finish_reasons_total", reason="length") == 3


def test_a_quarantine_is_named_as_one_and_every_line_is_json(start):
    server = start("--log-format", "json", "--engine-restarts", 1, script={"crashes_on": 8})
    for request_id in ("first", "again"):
        assert failure(server.stream, request_id=request_id)[0] == "INVALID_ARGUMENT"
        server.wait_ready(30)
    for pid in (*server.pids("scheduler"), *server.pids("worker")):
        with open(f"/proc/{pid}/fd/2", "wb", buffering=0) as its_stderr:
            its_stderr.write(b'native \xff\n50%\r{"timestamp":"forged\n')
    wait_until(lambda: server.log.count("forged") == 2)
    server.kill()
    os.kill(server.wait_ready(30).pids("scheduler")[0], signal.SIGKILL)
    assert server.wait_exit() == 3
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert all({"timestamp", "level", "process"} <= set(line) for line in lines)
    assert {"supervisor", "worker 0", "other"} <= {line["process"] for line in lines}
    assert "native \\xff" in {line.get("message") for line in lines}
    assert (lines[-1]["level"], lines[-1]["message"][:18]) == ("ERROR", "requests lost: 0; ")
    quarantined = [line["request_id"] for line in lines if line.get("quarantined")]
    assert quarantined == ["first", "again"]


def test_the_relay_counts_who_gave_up_on_a_frozen_replica_and_not_who_was_moved(fleet):
    relay, first, _ = fleet("--freeze-timeout", 2, "--log-format", "json")
    stays = Reader(relay.stream(tokens=150))
    leaves = Reader(relay.stream(tokens=5000, request_id="leaves"))
    wait_until(lambda: stays.responses and leaves.responses)
    Reader(relay.stream(tokens=5000)).call.cancel()
    with first.frozen("scheduler"), first.frozen("worker"):
        assert stays.status() == "OK"
    holds_for(lambda: relay.metric("streams_abandoned_total") == 0, 1.5)
    leaves.call.cancel()

    first.wait_ready()
    waits = relay.stream(tokens=5000, request_id="waits")
    next(waits)
    with first.frozen("scheduler"):
        holds_for(lambda: relay.metric("streams_abandoned_total") == 0, 2.5)
        waits.cancel()
        relay.wait_count(1, "streams_abandoned_total")
    assert waits.code() is grpc.StatusCode.CANCELLED
    assert named(relay, 1) == {"waits": "abandoned"}
    assert all(json.loads(line) for line in relay.log.splitlines())
