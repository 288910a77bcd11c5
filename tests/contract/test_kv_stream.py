"""SubscribeKvEvents: cursors, load records and heartbeats."""

import itertools

import psutil
import pytest
from smg_grpc_proto.generated import common_pb2 as common

from tests.support.calls import failure
from tests.support.fair_time import fair_time
from tests.support.readers import in_background


def subscribe(server, cursor=0, **fields):
    request = common.SubscribeKvEventsRequest(start_sequence_number=cursor, **fields)
    return server.stub.SubscribeKvEvents(request, timeout=15)


def read(stream, count):
    with_events = (batch for batch in stream if not batch.load.load_only)
    return [(each.dp_rank, each.sequence_number) for each in itertools.islice(with_events, count)]


def test_replay_and_resuming_from_either_ranks_cursor(start):
    server = start(ranks=2)
    live = subscribe(server)
    assert live.initial_metadata() is not None
    assert live.is_active()
    server.script(0, kv_batches=2)
    first, second = read(live, 2)
    assert (first[0], second) == (0, (0, first[1] + 1))
    server.script(1, kv_batches=2)
    third, fourth = read(live, 2)
    assert (third[0], fourth) == (1, (1, third[1] + 1))
    assert read(subscribe(server), 4) == [first, second, third, fourth]
    assert read(subscribe(server, first[1]), 3) == [second, third, fourth]
    assert read(subscribe(server, third[1]), 1) == [fourth]
    assert failure(subscribe, server, second[1] + 1)[0] == "OUT_OF_RANGE"


def test_no_cursor_of_another_process_is_accepted(start):
    old, new = (start(script={"kv_batches": count}) for count in (3, 50))
    read(subscribe(new), 50)
    for _, cursor in [*read(subscribe(old), 3), (0, 1)]:
        assert failure(subscribe, new, cursor)[0] == "OUT_OF_RANGE"


def test_load_records_follow_changes_and_beat_while_idle(start):
    server = start(script={"step_time": 0.01})
    records = subscribe(server, load_records_before_first_batch=True)
    beats = [next(records) for _ in range(3)]
    assert [(each.sequence_number, each.load.load_only) for each in beats] == [(0, True)] * 3
    assert [each.load.sample for each in beats] == [1, 2, 3]
    assert beats[0].load.HasField("queues")
    assert not beats[-1].load.HasField("engine_silence_ms")

    server.script(kv_batches=1)
    batch = next(each for each in records if each.events)
    assert (batch.HasField("load"), batch.load.load_only) == (True, False)
    stream = server.stream(tokens=50_000)
    change = next(each for each in records if each.load.running_requests == 1)
    assert (change.sequence_number, len(change.events)) == (batch.sequence_number, 0)
    with server.frozen("scheduler"):
        waiting = server.stream([1] * 100)
        silent = next(each.load for each in records if each.load.engine_silence_ms > 1500)
        assert (silent.prefill_pending_tokens, silent.engine_reports_steps) == (100, True)
    stream.cancel()
    waiting.cancel()


def test_an_older_subscriber_gets_no_record_before_the_first_batch(start):
    server = start()
    older = subscribe(server)
    list(itertools.islice(subscribe(server, load_records_before_first_batch=True), 2))
    server.script(kv_batches=1)
    assert next(older).events


def test_without_a_publisher_the_call_is_unimplemented(start):
    assert failure(subscribe, start("--no-kv-events"))[0] == "UNIMPLEMENTED"


@pytest.mark.timed
def test_fifty_subscribers_share_a_snapshot_that_delays_no_token(start):
    server = start(script={"step_time": 0.01, "kv_batches": 260, "blocks_in_a_kv_batch": 1000})
    # These push the blocks' own batches out of the history.
    server.script(kv_batches=260 + 70, blocks_in_a_kv_batch=0, kv_padding=1 << 20)

    def memory():
        pids = server.pids("manager") + server.pids("worker")
        return sum(psutil.Process(pid).memory_info().rss for pid in pids)

    def is_a_load_record(encoded):
        return common.KvEventBatch.FromString(encoded).load.load_only

    def blocks_in_a_snapshot():
        # As bytes: parsing them here would delay our own reading of the tokens.
        path = "/sglang.grpc.scheduler.SglangScheduler/SubscribeKvEvents"
        stream = server.connect().unary_stream(path)(b"", timeout=120)
        head = common.KvEventBatch.FromString(next(stream)).snapshot
        chunks = (each for each in stream if len(each) > 1000 or not is_a_load_record(each))
        *_, last = itertools.islice(chunks, head.count - 1)
        assert common.KvEventBatch.FromString(last).snapshot.index == head.count - 1
        stream.cancel()
        return head.blocks

    # Its first token comes behind them all.
    tokens = server.stream(tokens=50_000)
    next(tokens)
    before = memory()
    snapshots, longest_gap = [in_background(blocks_in_a_snapshot) for _ in range(50)], 0
    while not all(each.done() for each in snapshots):
        began = fair_time()
        next(tokens)
        longest_gap = max(longest_gap, fair_time() - began)
    tokens.cancel()
    assert {each.result() for each in snapshots} == {260_000}
    assert longest_gap < 0.25
    assert memory() - before < 200 << 20
