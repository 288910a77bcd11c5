"""The server's phase. It follows the engine's runs, until a signal or a failure ends the server."""

from typing import Literal

from smg_grpc_servicer.health.engine_run import EngineRun, Event, Incident, State

Phase = Literal["loading", "warming", "serving", "recovering", "draining", "failed"]


class Lifecycle:
    def __init__(self, now: float) -> None:
        self.phase: Phase = "loading"
        self.since = now
        self.run = EngineRun(0)
        # When the run entered its state. For how long runs were in each, on their way to serving.
        self.step_since = now
        self.first_steps: dict[State, float] = {}
        self.last_steps: dict[State, float] = {}
        self.has_served = False
        # The first cause. It is kept when a draining server fails, whose phase stays.
        self.failure = ""

    def on(self, event: Event, now: float) -> bool:
        """Passes it to the run, and says whether it was in time."""
        step = self.run.state
        if is_in_time := self.run.on(event):
            if event not in ("failed", "gone"):
                self.last_steps[step] = now - self.step_since
                self.first_steps.setdefault(step, now - self.step_since)
            self.step_since = now
        if self.run.state == "serving":
            self._enter("serving", now)
            self.has_served |= self.phase == "serving"
        elif self.has_served:
            self._enter("recovering", now)
        elif self.run.is_loaded:
            self._enter("warming", now)
        return is_in_time

    def end_run(self, incident: Incident, now: float) -> bool:
        """False if it is ending already: one failure brings others after it."""
        if is_first := self.on("failed", now):
            incident.at, self.run.incident = now, incident
        return is_first

    def begin_run(self, number: int) -> None:
        assert self.run.state == "ended"
        self.run = EngineRun(number, follows=self.run.incident)

    def drain(self, now: float) -> None:
        self._enter("draining", now)

    def fail(self, cause: str, now: float) -> None:
        self.failure = self.failure or cause
        self._enter("failed", now)

    def _enter(self, phase: Phase, now: float) -> None:
        if self.phase not in (phase, "draining", "failed"):
            self.phase, self.since = phase, now
