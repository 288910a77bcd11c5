"""A server without processes: the three owners as they are, and a model of all around them.

Weights are a number, and each token is the number of the weights that made it.
"""

import itertools
from dataclasses import dataclass, field

from smg_grpc_servicer.control import admission, steps
from smg_grpc_servicer.control.wanted import Wanted
from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.health.engine_run import Incident
from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.health.server import Judgement
from smg_grpc_servicer.health.verdicts import judge_services
from smg_grpc_servicer.ipc import calls
from smg_grpc_servicer.ipc.calls import Result
from smg_grpc_servicer.ipc.files import FileMark, Files
from smg_grpc_servicer.ipc.reports import EngineLoaded
from smg_grpc_servicer.ipc.work import Embed
from smg_grpc_servicer.recovery import attempts
from smg_grpc_servicer.recovery.policy import RestartBudget
from smg_grpc_servicer.settings import Settings
from tests.scripted.engine import scripted_facts

FOLDERS = ("start", "a", "b")
PATIENCE = 600


def contents(files):
    return files.marks[0].size


@dataclass(eq=False)
class Request:
    lora_id: str | None
    # held, waits, runs or ended.
    place: str = "held"
    attempts: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    # An operator has asked that it go on under other weights.
    may_mix: bool = False
    endings: list = field(default_factory=list)

    @property
    def work(self):
        made_by = attempts.made_by(self.attempts) if self.tokens else None
        is_retry = len(self.attempts) > 1
        return Embed(input_ids=[], lora_id=self.lora_id, is_retry=is_retry, made_by=made_by)

    def end(self, how):
        self.place = "ended"
        self.endings.append(how)


@dataclass
class Engine:
    files: Files
    gate: calls.Gate = field(default_factory=calls.Gate)
    is_paused: bool = False
    adapters: set = field(default_factory=set)
    under_way: list = field(default_factory=list)


class World:
    def __init__(self):
        self.now, self._writes = 0.0, itertools.count()
        self.disk, self.hashed = {}, set()
        for number, folder in enumerate(FOLDERS):
            self.write(folder, number)
        self.lifecycle, self.budget = Lifecycle(0), RestartBudget(3)
        self.wanted = Wanted(lambda files: f"id {contents(files)}" if files in self.hashed else "")
        self.engine = self.actual = None
        self.requests, self.are_warm, self.has_suspects = [], False, False
        # Each time that a request was started: on what, and what the server then reported.
        self.starts = []

    def write(self, folder, number):
        self.disk[folder] = Files(folder, (FileMark("w", folder, number, 0, next(self._writes)),))

    def at(self, *places):
        return [each for each in self.requests if each.place in places]

    @property
    def verdicts(self):
        reasons = admission.set_aside(self.lifecycle.run, self.wanted, self.actual)
        return judge_services(self.lifecycle, [], reasons, queues=False)

    @property
    def refusal(self):
        owners = (self.lifecycle, self.wanted, self.actual)
        judgement = Judgement([], self.verdicts)
        return admission.admission(*owners, judgement, Settings(), self.now).refusal

    def publish(self):
        """As the supervisor does after every change."""
        run, wanted, actual = self.lifecycle.run, self.wanted, self.actual
        if actual:
            actual.held = len(self.at("held"))
        steps.close_hopeless(wanted, actual, self.now)
        while actual:
            while step := steps.begin_next_step(run, wanted, actual):
                self.engine.under_way.append(step)
            workers = {"are_warm": self.are_warm, "have_resumed": not self.at("held")}
            workers["have_tried"] = not self.has_suspects
            if not (event := steps.due_event(run, wanted, actual, **workers)):
                break
            self.lifecycle.on(event, self.now)

    def send(self, request):
        request.attempts.append(attempts.Attempt(self.lifecycle.run.number, range(1)))
        self._judge(request)

    def make_tokens(self):
        for request in self.at("runs") if self.engine and not self.engine.is_paused else ():
            request.tokens.append(contents(self.engine.files))
            if request.attempts[-1].weights is None:
                request.attempts[-1].weights = self.engine.gate.number_for(request.lora_id)

    def report(self):
        if self.actual:
            self.actual.begun = len(self.at("runs"))
            self.actual.adapters_in_use = [each.lora_id for each in self.at("runs")]

    def fail_engine(self, kind):
        incident = Incident(kind, "it has failed")
        if not self.lifecycle.end_run(incident, self.now):
            return
        if self.actual:
            incident.met_an_admin_call = any(order for _, order in self.actual.busy.values())
            steps.end_run(self.wanted, self.actual, incident.cause)
        self.engine, self.actual, self.are_warm = None, None, False
        self.has_suspects |= kind != "operator" and bool(self.at("runs"))
        for request in self.at("runs", "waits"):
            request.place = "held"
        if incident.spends_a_restart and self.budget.can_spend(self.now):
            self.budget.spend(self.lifecycle.run.number, self.now)
        elif incident.spends_a_restart:
            self.lifecycle.fail("the restarts are used up", self.now)
            for request in self.at("held"):
                request.end("UNAVAILABLE")

    def go_on(self, outcome="succeeds"):
        """The next thing that the engine or the workers would do. False if there is none."""
        lifecycle, run = self.lifecycle, self.lifecycle.run
        if lifecycle.failure:
            return False
        if run.state == "ending":
            lifecycle.on("gone", self.now)
            lifecycle.begin_run(run.number + 1)
        elif run.state == "loading":
            self.engine = Engine(self.disk["start"])
            lifecycle.on("loaded", self.now)
            self.actual = self.wanted.meet(EngineLoaded(scripted_facts(), self.engine.files, []))
        elif self.engine.under_way:
            step = self.engine.under_way.pop(0)
            steps.end_step(self.wanted, self.actual, step, self._take(step, outcome))
        elif run.state == "warming" and not self.are_warm:
            self.are_warm = True
        elif run.state == "trials":
            replay = Embed(input_ids=[], is_replay=True)
            assert not self.engine.is_paused
            assert admission.at_the_gate(self.engine.gate, replay) != "waits"
            self.has_suspects = False
        elif run.is_past_trials and self.at("held"):
            self.send(self.at("held")[0])
        else:
            return False
        self.publish()
        return True

    def settle(self):
        for _ in range(200):
            self.report()
            self.publish()
            if not self.go_on():
                return
        raise AssertionError("the steps never end")

    def look_at_the_disk(self):
        self.hashed |= set(self.disk.values())
        if self.actual and self.actual.lacks_files:
            found = self.disk[self.wanted.weights.files.folder]
            self.actual.lacks_files = not self.wanted.recognize(found)

    def _judge(self, request):
        fate = admission.at_the_gate(self.engine.gate, request.work)
        if isinstance(fate, RequestError):
            request.end(fate.code)
            return
        request.place = fate
        if fate == "runs":
            assert request.lora_id in {None, *self.engine.adapters}
            self.starts.append((contents(self.engine.files), contents(self.wanted.weights.files)))

    def _begun(self):
        return self.at("runs") + [each for each in self.at("waits") if each.work.is_retry]

    def _take(self, step, outcome):
        engine = self.engine
        match step:
            case calls.Gate():
                engine.gate = step
                for request in self.at("waits"):
                    self._judge(request)
            case calls.AbortBegun():
                for request in self._begun() + self.at("held"):
                    request.end("abort")
            case calls.Pause() | calls.Continue():
                assert engine.gate.stops == "all"
                engine.is_paused = isinstance(step, calls.Pause)
            case calls.LoadWeights():
                return self._load(step, outcome)
            case calls.LoadAdapter():
                if outcome != "succeeds":
                    return Result(False, "it does not fit")
                engine.adapters.add(step.lora_name)
            case calls.UnloadAdapter():
                if any(each.lora_id == step.lora_name for each in self.at("runs")):
                    return Result(False, is_early=True)
                engine.adapters.remove(step.lora_name)
        return Result()

    def _load(self, step, outcome):
        engine, files = self.engine, self.disk[step.update.model_path]
        assert engine.gate.stops == "all"
        if step.is_restore and files != step.files:
            return Result(False, "its files have changed", "NOT_FOUND")
        if self._begun() and not step.may_mix:
            return Result(False, is_early=True)
        if outcome == "fails":
            return Result(False, "refused", "FAILED_PRECONDITION")
        if outcome == "damages":
            engine.files = Files("", (FileMark("w", "", -1, 0, 0),))
            for request in self.at("runs", "waits"):
                request.end("UNAVAILABLE")
            return Result(False, "ranks differ", "DATA_LOSS")
        engine.files = files
        return Result(files=files)
