"""One life of the engine. A restart ends a run and begins another, so nothing here is ever reset.

    loading    the schedulers start, and load the model that the command line names
    restoring  the engine gets what operators have asked for since: weights, adapters, a log level
    warming    the workers warm it up
    trials     suspects of the last failure run alone, and then all held requests are sent again
    serving    it takes new requests
    ending     it has failed, or an operator has asked for another; its processes are being killed
    ended      they are gone, with their memory and their ports

An event that a state does not list is late, and changes nothing.
"""

from dataclasses import dataclass, field
from typing import Literal

State = Literal["loading", "restoring", "warming", "trials", "serving", "ending", "ended"]
Event = Literal["loaded", "restored", "warmed", "resumed", "failed", "gone"]
Kind = Literal["crash", "hang", "operator"]

TRANSITIONS: dict[State, dict[Event, State]] = {
    "loading": {"loaded": "restoring", "failed": "ending"},
    "restoring": {"restored": "warming", "failed": "ending"},
    "warming": {"warmed": "trials", "failed": "ending"},
    "trials": {"resumed": "serving", "failed": "ending"},
    "serving": {"failed": "ending"},
    "ending": {"gone": "ended"},
    "ended": {},
}


@dataclass
class Incident:
    """Why a run ends."""

    kind: Kind
    cause: str
    # By a signal from outside: killed, or stopped.
    was_signalled: bool = False
    # In the words of the process that failed.
    is_explained: bool = False
    # The engine was busy with an admin call, which is then the likely cause.
    met_an_admin_call: bool = False
    at: float = 0.0

    @property
    def how(self) -> Literal["crashed", "killed", "asked"]:
        if self.kind == "operator":
            return "asked"
        return "killed" if self.was_signalled else "crashed"

    @property
    def spends_a_restart(self) -> bool:
        """An admin call must never be what ends the server."""
        return self.kind != "operator" and not self.met_an_admin_call


@dataclass(eq=False)
class EngineRun:
    number: int
    # What ended the run before it.
    follows: Incident | None = None
    state: State = "loading"
    incident: Incident | None = None
    # By rank, how its process ended, where no restart follows.
    dead_ranks: dict[int, str] = field(default_factory=dict)

    def on(self, event: Event) -> bool:
        """Whether the event was in time."""
        following = TRANSITIONS[self.state].get(event)
        self.state = following or self.state
        return following is not None

    @property
    def is_loaded(self) -> bool:
        return self.state in ("restoring", "warming", "trials", "serving")

    @property
    def is_warm(self) -> bool:
        return self.state in ("trials", "serving")

    @property
    def is_over(self) -> bool:
        return self.state in ("ending", "ended")

    @property
    def outage(self) -> Incident | None:
        """The incident that the server has not yet recovered from."""
        return None if self.state == "serving" else self.incident or self.follows
