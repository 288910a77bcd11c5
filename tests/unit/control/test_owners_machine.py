"""Crashes, admin calls and requests in any order, against the owners of the engine's facts."""

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from smg_grpc_servicer.ipc import calls
from tests.unit.control.world import FOLDERS, PATIENCE, Request, World, contents

# How much of what is due gets done before the next rule.
PROGRESS = st.sampled_from([0, 1, 2, 3, 5, 8, 50, 50, 50])
MODES = st.sampled_from(["in_place", "retract", "abort"])
is_warm = precondition(lambda self: self.world.lifecycle.run.is_warm)


class Owners(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World()
        self.world.settle()
        # What the operator has asked for, kept apart from the owners under test.
        self.pause, self.is_cordoned, self.is_terminated = "", False, False
        self.orders, self.unprovoked_failures = [], 0

    def then(self, progress):
        self.world.publish()
        for _ in range(progress):
            if not self.world.go_on():
                break
            self.world.make_tokens()
            self.world.report()
            self.note_outcomes()

    def note_outcomes(self):
        for order in [each for each in self.orders if each.outcome]:
            self.orders.remove(order)
            if order.outcome.success and getattr(order.operation, "keep_pause", False):
                self.pause = self.pause or "retract"
        for step in self.world.engine.under_way if self.world.engine else ():
            if isinstance(step, calls.LoadWeights) and not step.is_restore:
                keeps_cache = self.pause == "in_place" and not step.update.flush_cache
                for request in self.world.at("runs", "waits", "held"):
                    request.may_mix |= self.pause == "retract" or keeps_cache

    @rule(lora_id=st.sampled_from([None, None, "x"]))
    def request(self, lora_id):
        world = self.world
        if not world.refusal:
            world.requests.append(Request(lora_id))
            world.send(world.requests[-1])
            world.make_tokens()

    @rule(by_the_client=st.booleans())
    def end_a_request(self, by_the_client):
        world = self.world
        can_finish = world.engine and not world.engine.is_paused
        places = ("runs", "waits", "held") if by_the_client else ("runs",) * bool(can_finish)
        for request in world.at(*places)[:1]:
            request.end("abort" if by_the_client else "length")

    @rule(progress=PROGRESS)
    def go_on(self, progress):
        self.then(progress)

    @rule(outcome=st.sampled_from(["fails", "damages"]), progress=PROGRESS)
    def a_step_goes_wrong(self, outcome, progress):
        self.world.go_on(outcome)
        self.then(progress)

    @rule(
        kind=st.sampled_from(["crash", "hang", "operator"]),
        times=st.integers(1, 2),
        progress=PROGRESS,
    )
    def engine_fails(self, kind, times, progress):
        for _ in range(times):
            self.unprovoked_failures += kind != "operator"
            self.world.fail_engine(kind)
            while self.world.at("held") and self.world.go_on() and progress:
                self.note_outcomes()
        self.then(progress)

    @is_warm
    @rule()
    def updates_crash_the_engine(self):
        world = self.world
        for _ in range(4):
            order = self.ask_for(calls.UpdateWeights("a", abort_all_requests=True))
            while not any(each is order for _, each in world.actual.busy.values()):
                if not world.go_on():
                    return
                self.note_outcomes()
            world.fail_engine("crash")
            assert order.outcome.code == "UNAVAILABLE"
            self.then(50)
            if not world.lifecycle.run.is_warm:
                return

    def ask_for(self, update):
        world = self.world
        order = world.wanted.order_update(update, PATIENCE, world.now)
        world.wanted.on_checked(order, calls.Result(files=world.disk[update.model_path]))
        self.orders.append(order)
        world.publish()
        self.note_outcomes()
        return order

    @is_warm
    @rule(
        folder=st.sampled_from(FOLDERS),
        option=st.sampled_from(
            [{}, {}, {"abort_all_requests": True}, {"keep_pause": True}, {"flush_cache": False}]
        ),
        progress=PROGRESS,
    )
    def update(self, folder, option, progress):
        self.ask_for(calls.UpdateWeights(folder, **option))
        self.then(progress)

    @is_warm
    @rule(mode=MODES, progress=PROGRESS)
    def ask_for_a_pause(self, mode, progress):
        running, self.pause = self.world.at("runs", "held"), mode
        self.world.wanted.set_pause(mode)
        self.world.publish()
        self.note_outcomes()
        self.then(progress)
        if mode == "abort" and progress == 50:
            assert all(each.endings for each in running), "an abort waits for nothing"

    @rule(progress=PROGRESS)
    def end_the_pause(self, progress):
        self.pause = ""
        self.world.wanted.end_pause(calls.Continue())
        self.then(progress)

    @is_warm
    @rule(loads=st.booleans(), progress=PROGRESS)
    def change_an_adapter(self, loads, progress):
        world, wanted = self.world, self.world.wanted
        if loads:
            order = wanted.order_load(calls.LoadAdapter("x", "path"), None)
        else:
            order = wanted.order_unload(calls.UnloadAdapter("x"))
        self.then(progress)
        if progress == 50 and not any(each.lora_id for each in world.at("runs")):
            world.settle()
            assert order.outcome, "only a running request holds an adapter up"

    @rule(folder=st.sampled_from(FOLDERS), number=st.integers(0, 3), is_hashed=st.booleans())
    def write_over(self, folder, number, is_hashed):
        self.world.write(folder, number)
        if is_hashed:
            self.world.look_at_the_disk()

    # Chance alone seldom puts the three steps of the next two rules in a row.
    @is_warm
    @rule(folder=st.sampled_from(FOLDERS), mode=MODES)
    def pause_while_an_update_waits_for_a_stream(self, folder, mode):
        self.request(None)
        self.update(folder, {}, 50)
        if self.world.lifecycle.run.is_warm:
            self.ask_for_a_pause(mode, 50)

    @is_warm
    @rule(number=st.integers(0, 3), is_hashed=st.booleans(), times=st.integers(1, 2))
    def served_files_change_under_a_stream_and_the_engine_fails(self, number, is_hashed, times):
        self.request(None)
        self.write_over(self.world.wanted.weights.files.folder, number, is_hashed)
        self.engine_fails("crash", times, 50)

    @rule(is_on=st.booleans())
    def cordon(self, is_on):
        self.is_cordoned = is_on
        if is_on:
            self.world.wanted.set_cordon("", self.world.now)
        else:
            self.world.wanted.cordon = ""

    @rule(progress=PROGRESS)
    def callers_lose_patience(self, progress):
        self.world.now += PATIENCE
        self.then(progress)

    @precondition(lambda self: len(self.world.requests) > 3)
    @rule()
    def sigterm(self):
        self.is_terminated = True
        self.world.lifecycle.drain(self.world.now)

    @invariant()
    def no_stream_mixes_weights_unasked(self):
        assert all(len(set(each.tokens)) <= 1 or each.may_mix for each in self.world.requests)

    @invariant()
    def no_request_ends_twice(self):
        assert all(len(each.endings) <= 1 for each in self.world.requests)

    @invariant()
    def requests_start_on_the_weights_that_are_reported(self):
        assert all(ran_on == reported for ran_on, reported in self.world.starts)

    @invariant()
    def readiness_is_as_the_docs_say(self):
        self.note_outcomes()
        world = self.world
        is_serving = world.lifecycle.run.state == "serving" and not self.is_terminated
        is_ready = world.verdicts["readiness"].serving
        if not is_serving or self.pause or self.is_cordoned:
            assert not is_ready
        elif contents(world.engine.files) != contents(world.wanted.weights.files):
            assert not is_ready
            assert world.refusal
        elif world.engine.files == world.wanted.weights.files and not world.actual.damage:
            assert is_ready
            assert not world.refusal
        assert world.verdicts["liveness"].serving != bool(world.lifecycle.failure)
        assert world.wanted.pause == self.pause

    @invariant()
    def no_admin_call_ends_the_server(self):
        assert not self.world.lifecycle.failure or self.unprovoked_failures > 3

    def teardown(self):
        """Left alone, every request and every call comes to its end."""
        world = self.world
        for _ in range(len(world.wanted.orders) + 2):
            world.wanted.end_pause(calls.Continue())
            world.settle()
            for request in world.at("runs"):
                request.end("length")
            world.settle()
        if not world.lifecycle.failure:
            assert all(len(each.endings) == 1 for each in world.requests)
            assert world.wanted.orders == []


def explore(examples):
    search = {"max_examples": examples, "stateful_step_count": 40, "phases": [Phase.generate]}
    chosen = settings(
        derandomize=True, deadline=None, database=None, report_multiple_bugs=False, **search
    )
    run_state_machine_as_test(Owners, settings=chosen)


def test_the_owners_keep_their_promises():
    explore(300)
