"""The rules on a whole server, and on a port's copy of its verdicts, on an injected clock."""

import copy

import pytest

from smg_grpc_servicer.control.admission import admission
from smg_grpc_servicer.control.wanted import Wanted
from smg_grpc_servicer.health.evidence import RankEvidence
from smg_grpc_servicer.health.freshness import Freshness
from smg_grpc_servicer.health.server import ServerWatch, worker_is_lost
from smg_grpc_servicer.health.verdicts import Timeouts
from smg_grpc_servicer.settings import Settings
from tests.unit.health.test_verdicts import SERVED, lifecycle_through

TIMEOUTS = Timeouts(stall=10, hang=180)
TICK = 0.25


class Story:
    def __init__(self, *phases):
        self.lifecycle = lifecycle_through(*phases or SERVED)
        self.watch, self.dead = ServerWatch(TIMEOUTS, TICK, 0), self.lifecycle.run.dead_ranks
        self.now = self.reported_at = self.progress_at = 0.0

    def run(self, seconds, *, manager=True, rank=True, workers=True):
        for _ in range(int(seconds / TICK)):
            self.now += TICK
            self.reported_at = self.now if manager else self.reported_at
            self.progress_at = self.now if manager and rank else self.progress_at
            self.watch.tick(self.reported_at, self.now)
            self.watch.saw_workers(self.lifecycle, self.now, can_serve=workers, can_queue=False)
        return self

    def judge(self):
        at = self.progress_at
        rank = RankEvidence(dp_rank=0, signal_at=at, progress_at=at, excused_at=at)
        return self.watch.judge(self.lifecycle, [rank], self.reported_at, [], self.now)

    def refusal(self):
        wanted = Wanted(lambda files: "")
        return admission(self.lifecycle, wanted, None, self.judge(), Settings(), self.now).refusal

    def passing(self):
        services = self.judge().services
        return [name for name in ("readiness", "liveness") if services[name].serving]


def test_a_rank_is_starting_until_the_server_has_served_and_dead_at_once():
    story = Story("warming").run(500, rank=False)
    assert (story.judge().ranks[0].state, story.passing()) == ("starting", ["liveness"])
    story.dead[0] = "killed"
    assert (story.judge().ranks[0].state, story.passing()) == ("dead", [])


@pytest.mark.parametrize(
    ("fault", "seconds", "passing", "reason"),
    [
        ("manager", 9.75, ["readiness", "liveness"], "serving"),
        ("manager", 10, ["liveness"], "the request manager has been silent for 10.0 s"),
        ("manager", 180, [], "the request manager has been silent"),
        ("workers", TICK, ["liveness"], "no worker is warm"),
        ("workers", 180.25, [], "no worker is warm"),
    ],
)
def test_troubles_of_our_own_processes(fault, seconds, passing, reason):
    story = Story().run(1).run(seconds, **{fault: False})
    assert story.passing() == passing
    assert story.judge().services["readiness"].reason.startswith(reason)
    assert story.run(TICK).passing() == ["readiness", "liveness"]


def test_a_rank_is_not_blamed_for_the_request_managers_silence():
    story = Story().run(1).run(2, rank=False).run(8, manager=False)
    reason = "rank 0 is stalled: the request manager has been silent for 8.0 s"
    assert story.judge().services["readiness"] == (False, reason)


def test_asking_for_a_verdict_changes_nothing():
    story = Story().run(5, workers=False)
    before = copy.deepcopy(story.watch)
    story.now += 1000
    story.judge()
    story.now -= 1000
    verdicts, story.watch = story.judge(), before
    assert story.judge() == verdicts


def test_our_own_pause_stops_every_clock_and_hides_nothing():
    story = Story().run(1).run(4, rank=False)
    story.now += 1000
    assert story.passing() == ["readiness", "liveness"]
    assert story.run(5, manager=False).passing() == ["readiness", "liveness"]
    assert story.run(1, manager=False).passing() == ["liveness"]


def test_a_report_from_during_our_pause_is_believed():
    story = Story().run(1)
    story.now = story.reported_at = 1000
    assert story.passing() == []


def test_requests_are_refused_at_hung_and_not_at_stalled():
    story = Story().run(20, rank=False)
    assert story.refusal() == ""
    story.lifecycle.drain(story.now)
    assert story.refusal() == "the server is draining"
    assert story.run(160, rank=False).refusal().startswith("rank 0 is hung")


@pytest.mark.parametrize(("said_hello", "limit"), [(True, 30), (False, 180)])
def test_when_a_silent_worker_is_lost(said_hello, limit):
    lost = [
        worker_is_lost(silence, TIMEOUTS, said_hello=said_hello) for silence in (limit - 1, limit)
    ]
    assert lost == [False, True]


def test_a_port_outlives_its_own_pause_but_not_the_supervisors_silence():
    freshness = Freshness(10, now=0)
    freshness.renewed(0)
    assert [second for second in range(1, 13) if freshness.has_expired(second)] == [11, 12]
    freshness.renewed(12)
    assert [second for second in range(500, 513) if freshness.has_expired(second)] == [511, 512]
    assert freshness.once_expired("startup") is None
    assert not freshness.once_expired("liveness").serving
