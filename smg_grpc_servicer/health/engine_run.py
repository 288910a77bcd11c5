"""One life of the engine. A restart ends a run and begins another, so nothing here is ever reset.

    loading    the schedulers start, and load the model that the command line names
    restoring  the engine gets what operators have asked for since: weights, adapters, a log level
    warming    the workers warm it up
    trials     the suspects of the last failure run alone, for a few steps each
    resuming   a pause is applied, if one is wanted, and the held requests are sent again
    serving    it takes new requests
    ending     it has failed, or an operator has asked for another; its processes are being killed
    ended      they are gone, with their memory and their ports

An event that a state does not list is late, and changes nothing.
"""

from dataclasses import dataclass, field
from typing import Literal

State = Literal[
    "loading", "restoring", "warming", "trials", "resuming", "serving", "ending", "ended"
]
Event = Literal["loaded", "restored", "warmed", "tried", "resumed", "failed", "gone"]
Kind = Literal["crash", "hang", "operator"]
# `killed` is by a signal from outside. `explained` leaves no request under suspicion.
How = Literal["crashed", "killed", "explained"]

TRANSITIONS: dict[State, dict[Event, State]] = {
    "loading": {"loaded": "restoring", "failed": "ending"},
    "restoring": {"restored": "warming", "failed": "ending"},
    "warming": {"warmed": "trials", "failed": "ending"},
    "trials": {"tried": "resuming", "failed": "ending"},
    "resuming": {"resumed": "serving", "failed": "ending"},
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
    # The cause is in the words of the process that failed, or none could be better.
    has_own_words: bool = False
    # The engine was busy with an admin call, which is then the likely cause.
    met_an_admin_call: bool = False
    # A page of a mapped file found no room.
    met_a_full_folder: bool = False
    at: float = 0.0

    @property
    def how(self) -> How:
        if self.kind == "operator" or self.met_a_full_folder:
            return "explained"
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
        return self.state in ("restoring", "warming") or self.is_warm

    @property
    def is_warm(self) -> bool:
        return self.state == "trials" or self.is_past_trials

    @property
    def is_past_trials(self) -> bool:
        """Until then nothing runs beside a suspect: no other request, and no operator's order."""
        return self.state in ("resuming", "serving")

    @property
    def is_over(self) -> bool:
        return self.state in ("ending", "ended")

    @property
    def outage(self) -> Incident | None:
        """The incident that the server has not yet recovered from."""
        return None if self.state == "serving" else self.incident or self.follows
