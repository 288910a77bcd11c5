"""The verdict rules, as stories told to a tracker on an injected clock."""

import itertools
from unittest.mock import Mock

import pytest

from smg_grpc_servicer.health.evidence import Load
from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.health.tracker import RankTracker
from smg_grpc_servicer.health.verdicts import (
    SCHEDULER_SERVICE,
    Timeouts,
    Trouble,
    judge_rank,
    judge_services,
)
from smg_grpc_servicer.manager import ranks

TIMEOUTS = Timeouts(stall=10, hang=180)
stamps = itertools.count(1)


def load(**fields):
    return lambda tracker, now: tracker.saw_load(Load(**{"stamp": next(stamps), **fields}), now)


def no_new_load(tracker, now):
    tracker.saw_load(tracker.evidence.load, now)


def maintenance(budget):
    return lambda tracker, now: tracker.maintenance_began("Flush", budget, now)


def unreadable_load(tracker, now):
    tracker.saw_load(None, now)


def call(tracker, now):
    tracker.call_sent("Flush", 600, now)


def nan(*, in_probe):
    return lambda tracker, now: tracker.saw_nan(now, in_probe=in_probe)


def probe_fails(tracker, now):
    tracker.probe_finished(now, "boom")


tokens, probe, ack = RankTracker.saw_work, RankTracker.probe_sent, RankTracker.probe_acknowledged
probe_done, maintenance_ends = RankTracker.probe_finished, RankTracker.maintenance_ended

# What happens at which second, when the rank is judged, its state, and words of the reason.
STORIES = {
    "fresh": ([], 9.9, "idle", ""),
    "silent": ([], 10, "stalled", "silent for 10.0 s"),
    "silent for long": ([], 180, "hung", "silent"),
    "streaming": ([(500, tokens)], 500.5, "busy", ""),
    "a probe ends a stall": ([(5, probe), (50, probe_done)], 51, "idle", ""),
    "a step that starts late gets the whole timeout": (
        [(4.9, load()), (5, probe)],
        14.8,
        "idle",
        "",
    ),
    "a lost probe": (
        [(5, probe), (6, load()), (11, load())],
        11,
        "stalled",
        "probe has waited 6.0 s",
    ),
    "an empty queue does not end a stall": ([(20, load())], 20, "stalled", "no work finishes"),
    "a prefill that advances": (
        [(1, load(queued_tokens=9)), (9, load(queued_tokens=5, prefill_work=4))],
        18,
        "busy",
        "",
    ),
    "a prefill that only fills the cache": (
        [(1, load(queued_tokens=9)), (9, load(queued_tokens=5, used_tokens=4))],
        18,
        "busy",
        "",
    ),
    "a queue that shrinks by cancels": (
        [(1, load(queued=9)), (9, load(queued=2))],
        10,
        "stalled",
        "never admitted",
    ),
    "acknowledged, never admitted": (
        [(5, probe), (8, ack), (8.2, load(queued=3))],
        10,
        "stalled",
        "queue of 3 is never admitted",
    ),
    "acknowledged by a running batch": (
        [(5, probe), (8, ack), (8.2, load(running=1))],
        17,
        "busy",
        "",
    ),
    "acknowledged by a step too slow to publish": (
        [(1, load(running=1)), (8, ack), (8.2, no_new_load)],
        17,
        "busy",
        "",
    ),
    "an empty rank that steps beside a busy one": (
        [(1, load()), (5, probe), (9, load(idle_steps=1)), (18, load(idle_steps=2))],
        27,
        "idle",
        "",
    ),
    "a stuck queue that steps beside a busy rank": (
        [(1, load(queued=1)), (5, probe), (8, ack), (9, load(queued=1, idle_steps=1))],
        10,
        "stalled",
        "never admitted",
    ),
    "a slow prefetch": (
        [(500, load(queued=2, waits_on_storage=True))],
        501,
        "waiting_on_peer",
        "2 requests wait for storage",
    ),
    "failing probes": (
        [(5, probe_fails), (6, load()), (9, probe_fails), (9.5, load(used_tokens=1))],
        10,
        "stalled",
        "probes fail (boom)",
    ),
    "waiting on a peer": (
        [(5, probe), (500, load(awaiting_peer=2))],
        501,
        "waiting_on_peer",
        "2 requests",
    ),
    "queued behind transfers": (
        [(500, load(transferring=1, queued=4))],
        501,
        "waiting_on_peer",
        "",
    ),
    "frozen while waiting on a peer": ([(5, load(awaiting_peer=2))], 15, "stalled", "silent"),
    "a peer is no excuse for our own queue": (
        [(9, load(awaiting_peer=1, queued=1))],
        10,
        "stalled",
        "never admitted",
    ),
    "within a call's budget": ([(1, maintenance(600))], 600, "maintenance", "Flush"),
    "past a call's budget": ([(1, maintenance(600))], 601, "hung", "Flush overran"),
    "a call stops the clock": ([(4, maintenance(600)), (304, maintenance_ends)], 309.9, "idle", ""),
    "a call does not reset the clock": (
        [(4, maintenance(600)), (304, maintenance_ends)],
        310,
        "stalled",
        "",
    ),
    "a call does not hide a stall": ([(11, maintenance(600))], 12, "stalled", "silent"),
    "a call that the rank took up": ([(1, call), (2, load())], 600, "maintenance", "Flush"),
    "a call sent into a freeze": ([(9, call)], 10, "stalled", "silent"),
    "a call that waits behind a wedged queue": (
        [(1, call), *((second, load(queued=1)) for second in range(2, 11))],
        10,
        "stalled",
        "never admitted",
    ),
    "slow steps that stream nothing": (
        [(4 * step, load(running=1, steps=step)) for step in range(1, 9)],
        41.9,
        "busy",
        "",
    ),
    "acknowledged, with no load sample to say why": (
        [(5, probe), (8, ack), (8.2, unreadable_load)],
        10,
        "stalled",
        "cannot be read",
    ),
    "acknowledged, long after the last sample": (
        [(1, load(running=1)), (20, ack), (20.2, no_new_load)],
        21,
        "stalled",
        "",
    ),
    "steps after a probe gave NaN": (
        [(1, load()), (2, nan(in_probe=True)), (9, load(running=1, steps=5))],
        11,
        "stalled",
        "not finite",
    ),
    "a long prefill after one request gave NaN": (
        [(1, load()), (2, nan(in_probe=False)), (9, load(queued_tokens=9, steps=5))],
        18,
        "busy",
        "",
    ),
    "a pause of our own": (
        [(500, lambda tracker, now: tracker.was_not_watched(496, now))],
        505.9,
        "idle",
        "",
    ),
    "the wall clock jumps back": ([(1, load(stamp=1e9)), (9, load(stamp=5.0))], 18, "idle", ""),
    "the wall clock is far ahead": (
        [(1, load(stamp=1e12)), (9, no_new_load)],
        11,
        "stalled",
        "silent",
    ),
}


@pytest.mark.parametrize("story", STORIES)
def test_rank_states(story):
    events, judged_at, state, reason = STORIES[story]
    tracker = RankTracker(0, TIMEOUTS.stall, now=0)
    for now, happen in events:
        happen(tracker, now)
    verdict = judge_rank(tracker.evidence, judged_at, TIMEOUTS)
    assert verdict.state == state
    assert reason in verdict.reason


EVENTS = {"warming": ("loaded", "restored"), "serving": ("warmed", "tried", "resumed")}


def lifecycle_through(*phases):
    lifecycle = Lifecycle(0)
    for phase in phases:
        if phase == "failed":
            lifecycle.fail("cause", 1)
        elif phase == "draining":
            lifecycle.drain(1)
        for event in EVENTS.get(phase, ()):
            lifecycle.on(event, 1)
    return lifecycle


SERVED = ("warming", "serving")


@pytest.mark.parametrize(
    ("phases", "trouble", "passing"),
    [
        ((), None, {"liveness"}),
        (("warming",), None, {"liveness"}),
        (SERVED, None, {"liveness", "startup", "readiness", ""}),
        (SERVED, "stalled", {"liveness", "startup", ""}),
        (SERVED, "hung", {"startup"}),
        (SERVED, "dead", {"startup"}),
        ((*SERVED, "draining"), None, {"liveness", "startup"}),
        ((*SERVED, "draining"), "hung", {"startup"}),
        (("draining",), None, {"liveness"}),
        (("failed",), None, set()),
        ((*SERVED, "draining", "failed"), None, {"startup"}),
    ],
)
def test_service_verdicts(phases, trouble, passing):
    verdicts = judge_services(
        lifecycle_through(*phases), [Trouble(trouble, "why")] if trouble else [], [], queues=False
    )
    assert verdicts.pop(SCHEDULER_SERVICE) == verdicts["readiness"]
    assert {service for service, verdict in verdicts.items() if verdict.serving} == passing
    assert all(verdict.reason for verdict in verdicts.values())


@pytest.mark.parametrize("last", ["draining", "failed"])
def test_the_last_two_phases_are_never_left(last):
    assert lifecycle_through(*SERVED, last, "loading", *SERVED, "draining", "failed").phase == last


def test_a_probe_is_sent_again_only_if_the_loop_turns_without_it():
    tracker = RankTracker(0, TIMEOUTS.stall, now=0)
    probe(tracker, 5)
    load()(tracker, 9)
    assert not tracker.probe_is_due(500)
    load()(tracker, 10)
    assert tracker.probe_is_due(10)


def test_unreadable_load_samples_are_logged_once(monkeypatch):
    monkeypatch.setattr(ranks, "logger", Mock())
    watched = ranks.Ranks(Mock(read_loads=lambda: [None]), 1, TIMEOUTS.stall, 0)
    for second in range(30):
        watched.step(second)
    (logged,) = ranks.logger.error.call_args_list
    assert "cannot be read" in logged.args[0]
