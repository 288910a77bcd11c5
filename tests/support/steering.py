"""Checks of a pause, an update and a restart, for a real server of any topology."""

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.ipc import calls
from tests.support.readers import Reader, stays_live_until_read
from tests.support.waiting import holds_for, wait_until

PROMPT = [11, 222, 3333, 44]


def ranks_of(server):
    return range(len(server.states()))


def on_each_rank(server, tokens, **fields):
    """A stream on each rank, once all have begun."""
    readers = [
        Reader(server.stream(PROMPT, tokens, data_parallel_rank=rank, timeout=300, **fields))
        for rank in ranks_of(server)
    ]
    wait_until(lambda: all(reader.responses for reader in readers), 30)
    return readers


def outputs(readers):
    assert all(
        each.tokens() == list(each.completes()[0].output_ids)
        for each in readers
        if each.completes()
    )
    return [reader.tokens() for reader in readers]


def check_a_pause(server, mode, seconds, tokens=200):
    expected, readers = outputs(on_each_rank(server, tokens)), on_each_rank(server, tokens)
    server.admin(calls.Pause(mode))
    wait_until(lambda: set(server.states()) == {"paused"})
    made, probes = [len(each.tokens()) for each in readers], server.metric("health_signals_total")
    holds_for(lambda: server.check("liveness") and set(server.states()) == {"paused"}, seconds)
    assert [len(each.tokens()) for each in readers] == made
    assert max(made) < tokens
    assert (server.metric("health_signals_total"), server.check("readiness")) == (probes, False)
    server.admin(calls.Continue())
    assert outputs(readers) == expected
    server.wait_ready(10)


def check_an_update(server, folder, new_tokens, tokens=100):
    """`new_tokens` begin the new weights' answer to PROMPT, which the cache has by the old."""
    old, readers = outputs(on_each_rank(server, tokens)), on_each_rank(server, tokens)
    assert old[0][: len(new_tokens)] != new_tokens
    server.admin(calls.UpdateWeights(folder, weight_version="second"))
    assert outputs(readers) == old
    assert server.stub.GetModelInfo(pb.GetModelInfoRequest()).weight_version == "second"
    for rank in ranks_of(server):
        complete = server.generate(PROMPT, len(new_tokens), data_parallel_rank=rank)
        assert (list(complete.output_ids), complete.cached_tokens) == (new_tokens, 0)


def check_a_kill(server, tokens=200):
    """Of the last scheduler, with a stream on every rank."""
    expected, readers = outputs(on_each_rank(server, tokens)), on_each_rank(server, tokens)
    server.kill(position=-1)
    stays_live_until_read(server, readers, 200)
    assert outputs(readers) == expected
    wait_until(lambda: server.metric("requests_resumed_total") == len(readers))
