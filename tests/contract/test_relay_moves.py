"""When a stream leaves its replica, where it goes, and when it must not."""

import os
import signal

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.ipc import calls
from tests.scripted.scheduler import expected_tokens
from tests.support.calls import failure, weights_ids
from tests.support.readers import Reader
from tests.support.waiting import holds_for, wait_until

PROMPT, TOKENS = (1, 2, 3), 100
KINDS = ({}, {"stream": False}, {"sampling": {"n": 3}}, {"return_logprob": True})


def under_way(relay, kinds=KINDS, tokens=TOKENS, **options):
    readers = [Reader(relay.stream(PROMPT, tokens, **options, **kind)) for kind in kinds]
    streaming = [r for r, kind in zip(readers, kinds, strict=True) if kind.get("stream", True)]
    wait_until(lambda: all(len(reader.tokens()) > 2 for reader in streaming))
    return readers


def assert_whole(readers, tokens=TOKENS):
    for reader in readers:
        for complete in reader.completes():
            expected = expected_tokens(PROMPT, tokens, complete.index)
            assert (complete.output_ids, complete.prompt_tokens) == (expected, len(PROMPT))
            assert reader.tokens(complete.index) in (expected, [])
            assert complete.output_logprobs.token_ids in (expected, [])
    assert all(reader.completes() for reader in readers)


def holder_of(servers, samples):
    return wait_until(
        lambda: next((s for s in servers if s.status().requests_in_flight == samples), None)
    )


def goes_on(reader):
    had = len(reader.tokens())
    wait_until(lambda: len(reader.tokens()) > had + 5)


def test_a_killed_replicas_streams_go_on_and_so_do_new_requests_to_its_port(fleet):
    relay, first, second = fleet()
    readers = under_way(relay)
    first.kill_whole()
    readers += [Reader(relay.stream(PROMPT, TOKENS)) for _ in range(3)]
    assert_whole(readers)
    assert len(readers[2].completes()) == 3
    assert readers[3].completes()[0].output_logprobs.token_ids
    relay.wait_count(4, "streams_moved_total", cause="lost")
    relay.wait_count(3, "streams_moved_total", cause="refused")
    assert relay.metric("streams_lost_total") == 0
    wait_until(lambda: relay.metric("kept_bytes") == 0)
    # The unstreamed one has started over, and the others have not.
    assert sum(each["made"] > 0 for each in second.client_requests()) == 5
    assert failure(relay.stub(0).HealthCheck, pb.HealthCheckRequest())[0] == "UNAVAILABLE"
    assert relay.stub(1).HealthCheck(pb.HealthCheckRequest()).healthy


def test_a_killed_worker_and_then_a_drains_deadline(fleet):
    relay, first, second = fleet("--max-replica-losses", 1, flags=("--drain-timeout", 0.2))
    readers = under_way(relay, tokens=250)
    second.script(step_time=0.5)
    os.kill(first.pids("worker")[0], signal.SIGKILL)
    holder_of([second], 6)
    relay.wait_ready(2)
    first.script(step_time=0)
    second.process.terminate()
    assert_whole(readers, 250)
    assert second.wait_exit() == 0
    relay.wait_count(4, "streams_moved_total", cause="drain")


def test_a_frozen_replicas_streams_leave_and_are_aborted_when_it_thaws(fleet):
    relay, first, _ = fleet("--freeze-timeout", 1.5)
    readers = under_way(relay)
    unmovable = under_way(relay, [{"return_hidden_states": True}])
    with first.frozen_whole():
        assert_whole(readers)
        assert "frozen" in failure(relay.stub().GetLoads, pb.GetLoadsRequest())[1]
    assert_whole(unmovable)
    assert len(first.journal("abort")) == 6
    relay.wait_count(4, "streams_moved_total", cause="frozen")


def test_a_relay_that_was_held_up_takes_no_replica_for_frozen(fleet):
    relay, first, _ = fleet("--freeze-timeout", 1.5)
    readers, carrier = under_way(relay, tokens=200), relay.family()[1]
    carrier.suspend()
    holds_for(lambda: first.check("readiness"), 2)
    carrier.resume()
    assert_whole(readers, 200)
    assert relay.metric("streams_moved_total") == 0


def test_other_weights_are_never_used_and_a_stream_waits_for_its_own(fleet, start):
    relay, first, other = fleet(shifts=(0, 7))
    streamed, whole = under_way(relay, KINDS[:2])
    first.kill_whole()
    # The router can give this one to any replica.
    assert whole.status() == "UNAVAILABLE"
    assert failure(relay.stream)[0] == "UNAVAILABLE"
    relay.wait_count(1, "streams_waiting")
    start("--port", first.port, port=first.port, shift=0)
    assert_whole([streamed])
    assert not other.client_requests()
    assert relay.metric("streams_lost_total", cause="handed_back") == 1


def test_the_wait_ends_at_its_limit_at_an_abort_and_at_a_deadline(fleet):
    relay, only = fleet("--move-timeout", 3, shifts=[0])
    patient, aborted, unmovable = under_way(
        relay, [{}, {"request_id": "mine", "sampling": {"n": 2}}, {"return_hidden_states": True}]
    )
    hurried = Reader(relay.stream(PROMPT, 900, timeout=2))
    wait_until(lambda: hurried.responses)
    only.kill_whole()
    assert unmovable.status() == "UNAVAILABLE"
    assert relay.stub().Abort(pb.AbortRequest(request_id="mine")).success
    assert [(each.finish_reason, each.output_ids) for each in aborted.completes()] == [
        ("abort", aborted.tokens(index)) for index in range(2)
    ]
    assert hurried.status() == "DEADLINE_EXCEEDED"
    assert patient.status() == "UNAVAILABLE"
    assert "--move-timeout of 3 s" in patient.call.details()
    relay.wait_count(1, "streams_lost_total", cause="no_sibling")
    relay.wait_count(2, "streams_lost_total")
    wait_until(lambda: relay.metric("streams") == relay.metric("streams_waiting") == 0)


def test_an_abort_and_a_cancellation_follow_a_moved_stream(fleet):
    relay, first, second = fleet()
    aborted, cancelled = under_way(relay, [{"request_id": "a"}, {"request_id": "ab"}], 900)
    first.kill_whole()
    goes_on(aborted)
    assert relay.stub(0).Abort(pb.AbortRequest(request_id="a")).success
    (complete,) = aborted.completes()
    assert (complete.finish_reason, complete.output_ids) == ("abort", aborted.tokens())
    goes_on(cancelled)
    cancelled.call.cancel()
    wait_until(lambda: second.status().requests_in_flight == 0)


def test_a_request_moves_off_two_lost_replicas_and_no_more(fleet):
    relay, *replicas = fleet(shifts=[0] * 4)
    (streamed,) = under_way(relay, [{}], 900)
    for _ in range(3):
        goes_on(streamed)
        replicas.remove(holder := holder_of(replicas, 1))
        holder.kill_whole()
    assert streamed.status() == "UNAVAILABLE"
    assert streamed.tokens() == expected_tokens(PROMPT, len(streamed.tokens()))
    relay.wait_count(1, "streams_lost_total", cause="too_many_losses")
    assert not replicas[0].client_requests()


def test_at_that_limit_an_unanswered_request_gets_a_status_that_no_router_retries(fleet):
    relay, first, second = fleet("--max-replica-losses", 0, flags=("--engine-restarts", 0))
    first.script(crashes_on=expected_tokens(PROMPT, 1)[0])
    assert failure(relay.stream, PROMPT)[0] == "ABORTED"
    assert not second.client_requests()


def test_at_a_restart_the_suspects_stay_and_a_convicted_request_reaches_no_sibling(fleet):
    relay, first, second = fleet()
    poison = [900]
    for server in (first, second):
        server.script(crashes_on=expected_tokens(poison, 10)[-1], max_running=2)
    (first.model / "loading").touch()
    (neighbour,) = under_way(relay, [{}])
    first.script(blocked=True)
    guilty = Reader(relay.stream(poison, 20, request_id="guilty"))
    holder_of([first], 2)
    queued = [Reader(relay.stream(PROMPT, TOKENS)) for _ in range(2)]
    holder_of([first], 4)
    first.script(blocked=False)
    assert_whole(queued)
    relay.wait_count(2, "streams_moved_total", cause="restart")
    assert first.status().requests_in_flight == 2
    first.finish_loading()
    assert guilty.status() == "INVALID_ARGUMENT"
    for position in (1, 0):
        code, details = failure(relay.stream, poison, 20, request_id="again", position=position)
        assert (code, "makes the engine crash" in details) == ("INVALID_ARGUMENT", True)
    assert_whole([neighbour])
    assert (second.status().recovery.restarts, len(second.client_requests())) == (0, 2)


def test_without_a_ready_sibling_a_restart_moves_nothing(fleet):
    relay, first, second = fleet()
    second.admin(calls.Pause("retract"))
    relay.wait_ready(1)
    readers = under_way(relay)
    first.admin(calls.RestartEngine())
    assert_whole(readers)
    assert (relay.metric("streams_moved_total"), second.client_requests()) == (0, [])


def test_moves_are_spread_by_load_and_paced(fleet):
    relay, first, *others = fleet("--move-tokens", 40_000, shifts=[0] * 3)
    first.script(prefill_chunk=20_000)
    long = [Reader(relay.stream([1] * 19_000, 900)) for _ in range(8)]
    under_way(relay, [{}] * 4, 900, position=1)
    wait_until(lambda: all(reader.responses for reader in long))
    for server in others:
        server.script(admits=False, prefill_chunk=20_000)
    first.kill_whole()
    relay.wait_count(4, "streams_waiting")
    wait_until(lambda: [server.status().requests_in_flight for server in others] == [6, 2])
    others[1].script(admits=True)
    wait_until(lambda: relay.metric("streams_waiting") == 0)
    others[0].script(admits=True)
    relay.wait_count(8, "streams_moved_total")
    wait_until(lambda: [server.status().requests_in_flight for server in others] == [6, 6])


def test_a_full_sibling_is_asked_again_and_one_without_the_adapter_is_not(fleet):
    relay, first, full, bare = fleet(shifts=[0] * 3)
    for server in (first, full):
        server.admin(calls.LoadAdapter("tuned", server.weights(1)))
    wait_until(lambda: weights_ids(first.stream(lora_id="tuned"))[-1])
    full.script(max_queued=0)
    readers = under_way(relay, [{"lora_id": "tuned"}])
    first.kill_whole()
    wait_until(full.client_requests)
    full.script(max_queued=9)
    assert_whole(readers)
    assert not bare.client_requests()


def test_a_stream_past_the_memory_bound_goes_on_unprotected(fleet):
    relay, first, _ = fleet("--max-kept-mib", 1)
    wordy = {"return_logprob": True, "top_logprobs_num": 1000}
    small, large = under_way(relay, [{}, wordy], 400)
    # At 5 kB a token, this one is past the bound even if the other has left all its room.
    (ending,) = under_way(relay, [wordy], 220)
    assert_whole([ending], 220)
    relay.wait_count(2, "streams_unprotected_total")
    assert relay.metric("kept_bytes") < 1 << 20
    first.kill_whole()
    assert large.status() == "UNAVAILABLE"
    assert_whole([small], 400)
    relay.wait_count(1, "streams_lost_total", cause="unprotected")
