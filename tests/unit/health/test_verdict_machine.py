"""A simulated rank misbehaves at random; the real probes and verdicts must keep up with it."""

from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from smg_grpc_servicer.health.evidence import Load
from smg_grpc_servicer.health.verdicts import Timeouts, judge_rank
from smg_grpc_servicer.ipc.work import Finish
from smg_grpc_servicer.manager.ranks import Ranks

TICK = 0.25
TIMEOUTS = Timeouts(stall=10, hang=40)
HEALTHY = ("idle", "streaming", "prefilling", "decoding silently", "waiting on a peer")
# Each fault, and the seconds beyond a timeout that it may take to show.
FAULTS = {"frozen": TICK, "never admitting": 2 * TICK, "failing probes": 6, "dropping input": 6}


class SimulatedRank(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now = self.turned_at = self.probed_at = self.changed_at = self.wall_offset = 0.0
        self.mode, self.was_well = "idle", True
        self.inbox, self.load, self.work, self.steps = [], None, 0, 0
        self.ranks = Ranks(self, 1, TIMEOUTS.stall, self.now)

    def probe(self, rid, dp_rank):
        # Another follows a probe only when the loop has been seen to turn without answering it.
        assert not self.inbox or self.turned_at - self.probed_at >= TIMEOUTS.stall / 2
        self.probed_at = self.now
        if self.mode != "dropping input":
            self.inbox.append(rid)

    def read_loads(self):
        return [self.load]

    @rule(jump=st.floats(-1e6, 1e6))
    def the_wall_clock_jumps(self, jump):
        self.wall_offset += jump

    @rule(mode=st.sampled_from([*HEALTHY, *FAULTS]), ticks=st.integers(1, 220))
    def behave(self, mode, ticks):
        if mode != self.mode:
            self.was_well = self.mode in HEALTHY and (self.was_well or self.in_mode_for() > 6)
            self.mode, self.changed_at = mode, self.now
        for _ in range(ticks):
            self.now += TICK
            if mode != "frozen":
                self.turn_the_loop()
            self.ranks.step(self.now)
            self.check_the_verdict()

    def in_mode_for(self):
        return self.now - self.changed_at

    def turn_the_loop(self):
        mode = self.mode
        self.work += mode == "prefilling"
        if mode == "streaming":
            self.ranks.trackers[0].saw_work(self.now)
        self.steps += mode == "decoding silently"
        self.turned_at = self.now
        self.load = Load(
            stamp=self.now + self.wall_offset,
            running=int(mode in ("streaming", "decoding silently")),
            queued=int(mode == "never admitting"),
            queued_tokens=int(mode == "prefilling"),
            awaiting_peer=int(mode == "waiting on a peer"),
            prefill_work=self.work,
            steps=self.steps,
        )
        if not self.inbox or mode in ("dropping input", "waiting on a peer"):
            return
        probe = self.inbox.pop()
        if mode in ("idle", "failing probes"):
            self.ranks.on_probe_finished(
                probe, Finish("length" if mode == "idle" else "abort"), self.now
            )
        else:
            self.ranks.on_health_signal(None, probe, self.now)

    def check_the_verdict(self):
        state = judge_rank(self.ranks.trackers[0].evidence, self.now, TIMEOUTS).state
        if self.mode in HEALTHY:
            if self.was_well or self.in_mode_for() > 6:
                assert state not in ("stalled", "hung")
        elif self.in_mode_for() >= TIMEOUTS.hang + FAULTS[self.mode]:
            assert state == "hung"
        elif self.in_mode_for() >= TIMEOUTS.stall + FAULTS[self.mode]:
            assert state in ("stalled", "hung")
        elif self.was_well:
            assert state != "hung"


def test_a_working_rank_is_never_called_stuck_nor_a_stuck_one_working():
    quick = settings(max_examples=150, stateful_step_count=12, deadline=None, database=None)
    run_state_machine_as_test(seed(2026)(SimulatedRank), settings=quick)
