"""Streams, aborts, limits and images."""

import os
import signal
from pathlib import Path

import grpc
import psutil
import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from tests.contract.conftest import NO_RESTARTS, SMALL_WINDOW
from tests.scripted.scheduler import expected_tokens
from tests.support.calls import chunks, completes, failure, generate_request, streamed_tokens
from tests.support.fair_time import stretched
from tests.support.http2 import first_headers
from tests.support.server import nothing_left_of
from tests.support.waiting import wait_until

IMAGE = {
    "pixel_values": {"data": bytes(4096), "shape": [1024], "dtype": "float32"},
    "mm_placeholders": [{"offset": 0, "length": 2}],
}


def segments(server):
    return list(Path("/dev/shm").glob(f"smg_image_{server.status().instance_id}_*"))


def test_chunks_are_incremental_and_complete_is_cumulative(start):
    server = start(script={"step_time": 0.01})
    responses = list(server.stream([4, 5], 6, sampling={"n": 2}, request_id="mine"))
    assert {response.request_id for response in responses} == {"mine"}
    for index, complete in enumerate(completes(responses)):
        expected = expected_tokens([4, 5], 6, index)
        assert streamed_tokens(responses, index) == list(complete.output_ids) == expected
        assert chunks(responses, index)[-1].completion_tokens == complete.completion_tokens == 6
    assert len({len(request["rid"]) for request in server.client_requests()}) == 1
    (whole,) = server.stream([4, 5], 120, stream=False)
    assert list(whole.complete.output_ids) == expected_tokens([4, 5], 120)
    wait_until(lambda: server.metric("tokens_total", kind="generated") == 132)
    assert server.metric("time_to_first_token_seconds_count") == 2
    assert server.metric("inter_token_latency_seconds_count") == 10
    assert server.metric("inter_token_latency_seconds_sum") > 0.05


def test_an_abort_matches_exactly_and_reaches_the_scheduler_once(start):
    server = start(script={"step_time": 0.01})
    names = ("req-1", "req-1", "req-10")
    first, twin, longer = streams = [
        server.stream(tokens=50_000, request_id=name) for name in names
    ]
    for stream in streams:
        next(stream)
    with server.frozen("scheduler"):
        for name in ("req-1", "req-1", "req", "unknown"):
            assert server.stub.Abort(pb.AbortRequest(request_id=name)).success
        assert [completes(stream)[0].finish_reason for stream in (first, twin)] == ["abort"] * 2
    assert longer.is_active()
    # The router both cancels and aborts a stream that it drops.
    longer.cancel()
    server.stub.Abort(pb.AbortRequest(request_id="req-10"))
    server.generate()
    aborted = [entry["rid"] for entry in server.client_requests("abort")]
    assert len(aborted) == len(set(aborted)) == 3


def test_cancellations_and_deadlines_are_counted_and_stop_the_work(start):
    server = start(script={"step_time": 0.01})
    assert failure(server.stream, tokens=50_000, timeout=stretched(0.3))[0] == "DEADLINE_EXCEEDED"
    stream = server.stream(tokens=50_000, sampling={"n": 2})
    next(stream)
    stream.cancel()
    wait_until(lambda: len(server.client_requests("abort")) == 3)
    wait_until(lambda: server.metric("rpcs_total", method="Generate") == 2)
    assert (
        server.metric("rpcs_total", code="DEADLINE_EXCEEDED")
        == server.metric("rpcs_total", code="CANCELLED")
        == 1
    )
    assert "Traceback" not in server.log


def test_a_refusal_comes_before_headers_and_before_the_scheduler(start):
    server = start("--max-message-mib", 1)
    stream = server.stream(prompt=[])
    assert failure(list, stream)[0] == "INVALID_ARGUMENT"
    raw = server.channel.unary_stream("/sglang.grpc.scheduler.SglangScheduler/Generate")
    assert failure(raw, b"\xff\xff") == (
        "INVALID_ARGUMENT",
        "the request is not a valid GenerateRequest",
    )
    code, details = failure(raw, bytes(2 << 20))
    assert (code, "1048576" in details) == ("RESOURCE_EXHAUSTED", True)
    assert failure(server.stream, lora_id="nobody") == (
        "INVALID_ARGUMENT",
        "lora_id names no loaded adapter",
    )
    assert server.client_requests() == []
    assert "Traceback" not in server.log

    def status_in_first_frame(**fields):
        payload = generate_request(**fields).SerializeToString()
        method = "/sglang.grpc.scheduler.SglangScheduler/Generate"
        return first_headers(server.port, method, payload).get("grpc-status")

    # Refused by the worker, by the request manager and by the scheduler.
    assert status_in_first_frame() is None
    assert status_in_first_frame(prompt=[]) == status_in_first_frame(lora_id="nobody") == "3"
    server.script(max_queued=0)
    assert status_in_first_frame() == "8"


def test_requests_over_the_limit_are_refused_at_once(start):
    server = start("--max-inflight-requests", 3, script={"step_time": 0.01})
    held = server.stream(tokens=50_000, sampling={"n": 2})
    next(held)
    assert failure(server.stream, sampling={"n": 2})[0] == "RESOURCE_EXHAUSTED"
    assert server.generate().completion_tokens == 4


def test_a_client_that_stops_reading_gets_merged_chunks_and_slows_nobody(start):
    server = start()
    worker = psutil.Process(server.pids("worker")[0])
    before = worker.memory_info().rss
    slow = SglangSchedulerStub(server.connect(options=SMALL_WINDOW))
    stream = slow.Generate(generate_request([9], 20_000, return_logprob=True))
    wait_until(lambda: server.client_requests())
    assert server.generate(tokens=50).completion_tokens == 50
    wait_until(lambda: server.metric("tokens_total", kind="generated") == 20_050, 60)
    assert worker.memory_info().rss - before < 10 << 20
    responses = list(stream)
    assert streamed_tokens(responses) == expected_tokens([9], 20_000)
    assert max(len(chunk.token_ids) for chunk in chunks(responses)) > 10_000
    for chunk in chunks(responses):
        assert list(chunk.output_logprobs.token_logprobs) == [-token for token in chunk.token_ids]


def test_output_over_the_limit_ends_that_request_even_if_nobody_reads(start):
    server = start("--max-output-mib", 1)
    slow = SglangSchedulerStub(server.connect(options=SMALL_WINDOW))
    stream = slow.Generate(
        generate_request(tokens=50_000, return_logprob=True, top_logprobs_num=1000)
    )
    wait_until(lambda: server.client_requests("abort"))
    code, details = failure(list, stream)
    assert (code, "--max-output-mib (1)" in details) == ("INVALID_ARGUMENT", True)


@pytest.mark.parametrize("flaw", ["unencodable", "unreadable"])
def test_a_bad_row_fails_its_own_request_only(start, flaw):
    server = start(script={"step_time": 0.01})
    neighbour = server.stream([5], 50)
    next(neighbour)
    code, details = failure(server.stream, tokens=50_000, request_id=flaw, return_logprob=True)
    assert (code, details[:30]) == ("FAILED_PRECONDITION", "the answer cannot be passed on")
    assert list(completes(neighbour)[0].output_ids) == expected_tokens([5], 50)
    wait_until(lambda: server.client_requests("abort"))


def test_embed(start):
    server = start("--is-embedding", ranks=2)
    for _ in range(2):
        response = server.stub.Embed(pb.EmbedRequest(tokenized={"input_ids": [3, 4]}))
        assert (list(response.embedding), response.embedding_dim, response.prompt_tokens) == (
            [3, 4],
            2,
            2,
        )
    assert {request["rank"] for request in server.client_requests()} == {0, 1}


def test_each_sample_gets_a_segment_and_none_is_left(start):
    server = start("--vision")
    assert len(completes(server.stream(mm_inputs=IMAGE, sampling={"n": 3}))) == 3
    assert [entry["size"] for entry in server.journal("segment")] == [4096] * 3
    assert failure(server.stream, mm_inputs=IMAGE, lora_id="nobody")[0] == "INVALID_ARGUMENT"
    assert segments(server) == []
    # This scheduler refuses before it takes the segment.
    server.script(max_queued=0)
    assert failure(server.stream, mm_inputs=IMAGE, sampling={"n": 2})[0] == "RESOURCE_EXHAUSTED"
    wait_until(lambda: not segments(server))


@pytest.mark.parametrize("end", ["cancel", "kill the worker"])
def test_a_segment_outlives_its_request_until_the_scheduler_has_it(start, end):
    server = start("--vision")
    with server.frozen("scheduler"):
        stream = server.stream(mm_inputs=IMAGE)
        wait_until(lambda: segments(server))
        # A call that passes the manager after the request.
        server.stub.Abort(pb.AbortRequest(request_id="other"))
        wait_until(lambda: server.metric("image_requests_total"))
        if end == "cancel":
            stream.cancel()
        else:
            os.kill(server.pids("worker")[0], signal.SIGKILL)
        wait_until(lambda: server.metric("requests_in_flight") == 0)
        assert len(segments(server)) == 1
    wait_until(lambda: server.journal("segment"))
    wait_until(lambda: not segments(server))


def test_no_segment_is_left_after_a_scheduler_dies(start):
    server = start(*NO_RESTARTS, "--vision")
    with server.frozen("scheduler"), nothing_left_of(server):
        stream = server.stream(mm_inputs=IMAGE)
        wait_until(lambda: segments(server))
        os.kill(server.pids("scheduler")[0], signal.SIGKILL)
        assert failure(list, stream)[0] == "UNAVAILABLE"
        server.wait_exit()


def test_images_go_inline_when_asked(start):
    server = start("--vision", "--image-transport", "inline")
    server.generate(mm_inputs=IMAGE)
    assert server.client_requests()[0]["inline_bytes"] == 4096
    wait_until(lambda: server.metric("image_requests_total", transport="inline_by_flag") == 1)


def test_an_idle_worker_gives_back_the_memory_of_large_requests(start):
    server = start("--vision")
    worker = psutil.Process(server.pids("worker")[0])
    pixels = {"data": bytes(100_000_000), "shape": [25_000_000], "dtype": "float32"}
    for _ in range(3):
        server.generate(mm_inputs=IMAGE | {"pixel_values": pixels})
    wait_until(lambda: worker.memory_info().rss < 100 << 20, 10)


def test_an_abort_returns_the_tokens_that_the_scheduler_held_back(start):
    server = start(script={"step_time": 0.01})
    unstreamed = server.stream([5], 5000, stream=False, request_id="mine")
    wait_until(server.client_requests)
    server.generate(tokens=30)
    server.stub.Abort(pb.AbortRequest(request_id="mine"))
    (complete,) = completes(unstreamed)
    assert (complete.finish_reason, complete.completion_tokens >= 30) == ("abort", True)
    assert list(complete.output_ids) == expected_tokens([5], complete.completion_tokens)


@pytest.mark.parametrize(("tokens", "repeats"), [(700, True), (1200, False)])
def test_no_response_passes_4_mib_by_gathering_or_repeating_logprobs(start, tokens, repeats):
    server = start()
    as_the_router = [*SMALL_WINDOW, ("grpc.max_receive_message_length", 4 << 20)]
    with grpc.insecure_channel(server.address, as_the_router) as channel:
        request = generate_request([5], tokens, return_logprob=True, top_logprobs_num=1000)
        stream = SglangSchedulerStub(channel).Generate(request, timeout=60)
        wait_until(lambda: server.metric("tokens_total", kind="generated") == tokens, 60)
        responses = list(stream)
    assert streamed_tokens(responses) == expected_tokens([5], tokens)
    for chunk in chunks(responses):
        assert chunk.output_logprobs.token_ids == chunk.token_ids
        assert len(chunk.output_logprobs.top_logprobs) == len(chunk.token_ids)
    (complete,) = completes(responses)
    assert list(complete.output_ids) == expected_tokens([5], tokens)
    assert len(complete.output_logprobs.top_logprobs) == tokens * repeats


def test_a_long_error_text_keeps_its_status(start):
    server = start()
    for letter, wire_bytes in {"错": 9, "😀": 12, "%": 3, "a": 1}.items():
        server.script(fail_prefix="r", failure=letter * 5000)
        answers = {failure(server.stream) for _ in range(30)}
        assert answers == {("INTERNAL", letter * (1000 // wire_bytes))}
