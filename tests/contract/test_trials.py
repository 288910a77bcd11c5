"""Who is convicted and what that costs. tests/compat has the steps of a real scheduler's trials."""

import os
import signal

import pytest

from smg_grpc_servicer.ipc import calls
from tests.contract.test_recovery import SLOW, begun, hold_the_next_load, is_whole
from tests.support.calls import chunks
from tests.support.readers import Reader, stays_live_until_read
from tests.support.server import nothing_left_of
from tests.support.waiting import wait_until

# No innocent stream gets as far as this token.
POISON = 990


def culprit(server, number, **fields):
    """It meets the poison some 70 tokens in, past the 50 at which a scheduler reports."""
    return Reader(server.stream([POISON - 70 - number], 100, **fields))


def test_convictions_never_end_a_server_and_their_restarts_come_back(start):
    server = start("--engine-restarts", 1, script={"step_time": 0.005, "crashes_on": POISON})
    innocent = begun(server, tokens=900)
    kinds = ({"stream": False}, {"sampling": {"stream_interval": 100_000}}, {})
    with_each_other = [
        Reader(server.stream([POISON - 60, n, -n % 1000], 100, **kind))
        for n, kind in enumerate(kinds)
    ]
    stays_live_until_read(server, with_each_other)
    assert [each.status() for each in with_each_other] == ["INVALID_ARGUMENT"] * 3
    server.wait_ready(30)
    assert culprit(server, 0).status() == "INVALID_ARGUMENT"
    assert is_whole(innocent, tokens=900)
    recovery = server.wait_ready(30).status().recovery
    assert (recovery.restarts_left, recovery.requests_quarantined) == (1, 4)
    assert server.metric("engine_restarts_given_back_total") == recovery.restarts
    assert {each["count"] - each["made"] for each in server.journal("request", "t")} == {3}


def test_a_kill_convicts_at_the_second_lone_trial(start):
    server = start(script=SLOW | {"hangs_on": POISON})
    guilty = Reader(server.stream([POISON], 10))
    for kills, prefix in enumerate(("r", "t", "t")):
        seen = 1 + (kills == 2)
        wait_until(lambda: len(server.journal("request", prefix)) == seen, 30)  # noqa: B023
        wait_until(lambda: server.journal("hang")[kills:])  # noqa: B023
        assert not guilty.done
        server.kill()
    assert guilty.status() == "INVALID_ARGUMENT"
    assert server.wait_ready(30).status().recovery.restarts_left == 3


def test_a_failure_beside_a_trial_convicts_nobody(start):
    server = start(script={"step_time": 0.2})
    stream = begun(server, tokens=8)
    hold_the_next_load(server)
    server.script(crashes_on=4, wait=False)
    wait_until(lambda: server.status().recovery.step == "loading", 30)
    # The replay is sent and lost, so the next failure finds it in no batch.
    server.script(crashes_on=None, loses_prefix="t", step_time=0, wait=False)
    server.finish_loading()
    wait_until(lambda: server.journal("lost"), 30)
    assert server.status().recovery.suspects_untried == 1
    hold_the_next_load(server)
    server.script(exit_code=1, wait=False)
    server.wait_restarts(2)
    server.script(exit_code=None, loses_prefix=None, wait=False)
    server.finish_loading()
    assert is_whole(stream, tokens=8)
    assert server.metric("requests_quarantined_total") == 0


def test_an_engine_that_fails_on_a_blank_too_ends_the_server_and_names_the_node(start):
    server = start("--node-name", "gpu-7", script={"crashes_above": 100})
    assert server.metric("node_suspected", node="gpu-7") == 0
    with nothing_left_of(server):
        large = Reader(server.stream([1] * 200))
        assert large.status() == "UNAVAILABLE"
        assert server.wait_exit() == 3
    last_line = server.log.splitlines()[-1]
    assert "also fails on a request of our own (200 tokens)" in last_line
    assert last_line.endswith('no request is to blame: check node "gpu-7"')
    assert "ended the engine" not in server.log


def test_suspects_are_tried_before_a_pause_comes_back(start):
    server = start(script=SLOW)
    stream = begun(server, tokens=200)
    server.admin(calls.Pause("in_place"))
    os.kill(server.pids("scheduler")[0], signal.SIGKILL)
    server.wait_restarts(1)
    wait_until(lambda: (server.status().phase, server.states()) == ("serving", ["paused"]), 30)
    assert len(server.journal("request", "t")) == 1
    made = len(stream.tokens())
    assert made < 200
    server.admin(calls.Continue())
    assert is_whole(stream, tokens=200)


@pytest.mark.parametrize("interval", [120, 100_000])
def test_a_long_stream_interval_is_kept_by_the_worker(start, interval):
    responses = list(
        start(script={"step_time": 0.002}).stream([1], 300, sampling={"stream_interval": interval})
    )
    first, *middle, _ = [len(chunk.token_ids) for chunk in chunks(responses)]
    assert first < 20
    assert len(middle) == 299 // interval
    assert all(size >= 100 for size in middle)
