"""The owners' state machine finds the faults that it is there to find."""

import pytest

from smg_grpc_servicer.control import steps
from smg_grpc_servicer.control.wanted import Wanted
from smg_grpc_servicer.health.engine_run import Incident
from smg_grpc_servicer.ipc import calls
from smg_grpc_servicer.recovery import attempts
from tests.unit.control.test_owners_machine import explore


def forgets_the_mode(meet):
    def meet_and_retract(wanted, loaded):
        wanted.pause = wanted.pause and "retract"
        return meet(wanted, loaded)

    return meet_and_retract


def keeps_the_number(meet):
    def meet_as_if_unchanged(wanted, loaded):
        before, actual = wanted.weights, meet(wanted, loaded)
        wanted.weights.number = (before or wanted.weights).number
        return actual

    return meet_as_if_unchanged


def lets_an_update_block_a_pause(choose):
    def choose_unless_waiting(run, wanted, actual):
        return None if wanted.orders and actual.begun else choose(run, wanted, actual)

    return choose_unless_waiting


def minds_no_request(choose):
    def choose_and_mix(*owners):
        job = choose(*owners)
        if job and isinstance(job[0], calls.LoadWeights):
            job[0].may_mix = True
        return job

    return choose_and_mix


FAULTS = {
    "a folder's new contents are served": (steps, "obstacle", lambda _: lambda *owners: ""),
    "changed files are taken for the old": (Wanted, "meet", keeps_the_number),
    "a request forgets its weights": (attempts, "made_by", lambda _: lambda tries: None),
    "a pause comes back as retract": (Wanted, "meet", forgets_the_mode),
    "a pause waits behind an update": (steps, "_for_the_schedulers", lets_an_update_block_a_pause),
    "an update passes paused requests": (steps, "_for_the_schedulers", minds_no_request),
    "failed updates end the server": (Incident, "spends_a_restart", lambda _: True),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_machine_finds_a_fault_that_is_put_back(fault, monkeypatch):
    owner, name, break_it = FAULTS[fault]
    monkeypatch.setattr(owner, name, break_it(getattr(owner, name)))
    with pytest.raises(AssertionError):
        explore(1000)
