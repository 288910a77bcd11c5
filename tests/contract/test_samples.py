"""A request's samples share one prefill, whatever happens while the first is ahead."""

import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.ipc import calls
from tests.contract.test_requests import IMAGE, segments
from tests.scripted.scheduler import expected_tokens
from tests.support.readers import Reader, in_background
from tests.support.waiting import wait_until


def with_the_first_ahead(server, **fields):
    server.script(admits=False)
    sent = len(server.client_requests())
    reader = Reader(server.stream([5, 0], 20, sampling={"n": 4}, **fields))
    wait_until(lambda: len(server.client_requests()) > sent)
    return reader


def are_whole(reader):
    made = [list(each.output_ids) for each in reader.completes()]
    return made == [expected_tokens([5, 0], 20, sample) for sample in range(4)]


def test_the_others_follow_the_first_to_its_rank(start):
    server = start(ranks=2)
    for stream in (True, False):
        assert are_whole(Reader(server.stream([5, 0], 20, sampling={"n": 4}, stream=stream)))
    assert [each["rank"] for each in server.client_requests()] == [0] * 4 + [1] * 4


def test_a_refusal_of_the_others_still_comes_before_any_response(start):
    server = start(script={"step_time": 0.01})
    stream = server.stream(tokens=50_000)
    next(stream)
    server.script(admits=False, max_running=2)
    reader = with_the_first_ahead(server)
    server.script(admits=True, max_queued=1)
    assert (reader.status(), reader.responses) == ("RESOURCE_EXHAUSTED", [])
    stream.cancel()


@pytest.mark.parametrize("end", ["abort", "cancel", "pause"])
def test_those_that_wait_end_with_the_first_and_leave_nothing(start, end):
    server = start("--vision")
    reader = with_the_first_ahead(server, request_id="mine", mm_inputs=IMAGE)
    if end == "cancel":
        reader.call.cancel()
    elif end == "abort":
        server.stub.Abort(pb.AbortRequest(request_id="mine"))
    else:
        server.admin(calls.Pause("abort"))
    assert end == "cancel" or [each.finish_reason for each in reader.completes()] == ["abort"] * 4
    wait_until(lambda: not segments(server) and server.client_requests("abort"))
    assert len(server.client_requests()) == 1


def test_they_go_through_a_restart_a_pause_and_an_update(start):
    server = start()
    reader = with_the_first_ahead(server)
    server.kill()
    server.script(admits=True, wait=False)
    assert are_whole(reader)

    server.wait_ready().admin(calls.Pause())
    reader = Reader(server.stream([5, 0], 20, sampling={"n": 4}))
    wait_until(lambda: server.status().requests_in_flight == 4)
    server.admin(calls.Continue())
    assert are_whole(reader)

    reader = with_the_first_ahead(server)
    update = in_background(server.admin, calls.UpdateWeights(server.weights(7)))
    wait_until(lambda: "update-weights" in server.log)
    server.script(admits=True)
    assert are_whole(reader), "all on the old weights"
    assert update.result() == "the weights are updated"
