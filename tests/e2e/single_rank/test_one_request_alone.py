"""Requests that used to end the server or hold it up, and numbers that are not finite."""

import json

import pytest

from tests.e2e.single_rank.conftest import STALL
from tests.e2e.single_rank.test_generate import PROMPT, reference, reference_pass
from tests.support.calls import completes, failure, outcome
from tests.support.fair_time import fair_time
from tests.support.models import encode
from tests.support.waiting import holds_for, holds_until, wait_until

SAMPLED = {"temperature": 0.7, "top_p": 0.9}
CONSTRAINT_FAILED = ("smg-constraint-failed", "engine")


@pytest.fixture
def neighbour(server):
    """A stream that runs beside the test's own, and must get its tokens."""
    expected = reference(PROMPT, 12)
    stream = server.stream(encode(PROMPT), 12)
    next(stream)
    yield stream
    assert list(completes(stream)[0].output_ids) == expected


@pytest.mark.usefixtures("neighbour")
@pytest.mark.parametrize("how", [SAMPLED, {}], ids=["sampled", "greedy"])
@pytest.mark.parametrize(
    "constraint", [{"regex": "(yes|no)", "min_new_tokens": 8}, {"regex": r"a[^\s\S]"}]
)
def test_a_step_with_no_token_left_fails_that_request(server, constraint, how):
    stream = server.stream(tokens=20, sampling={**constraint, **how, "ignore_eos": False})
    assert failure(list, stream) == (
        "FAILED_PRECONDITION",
        "no token satisfies both the constraint and min_new_tokens, if that is set",
    )
    assert CONSTRAINT_FAILED in stream.trailing_metadata()


@pytest.mark.usefixtures("neighbour")
def test_an_error_that_echoes_a_lone_surrogate_reaches_its_caller(server):
    schema = json.dumps({"properties": {"\ud800": {"not": {}}}})
    code, details = failure(server.stream, sampling={"json_schema": schema})
    assert (code, "\\ud800" in details) == ("INVALID_ARGUMENT", True)


@pytest.mark.parametrize(
    ("regex", "samples"), [(r"(\w+ ?){1,50}\.", 1), (r"(\w+ ?){1,51}\.", 3)], ids=["one", "three"]
)
def test_a_constraint_with_slow_masks_is_given_up(server, regex, samples):
    # Samples that score their prompt start together, so their masks are in one step.
    scored = {"return_logprob": True, "logprob_start_len": 0}
    costly = server.stream(encode(PROMPT), 40, sampling={"regex": regex, "n": samples}, **scored)
    next(costly)
    began = fair_time()
    assert server.generate(encode(PROMPT), 6).completion_tokens == 6
    code, details = failure(list, costly)
    assert (code, "too costly" in details) == ("FAILED_PRECONDITION", True)
    # Left to run, the second to the fourth mask alone take 15 s.
    assert fair_time() - began < 6


def test_hidden_states_of_every_chunk(server):
    prompt = list(range(3000, 3030))
    complete = server.generate(prompt, 2, return_hidden_states=True)
    expected = reference_pass([*prompt, complete.output_ids[0]]).hidden_states[-1][0]
    assert [state.position for state in complete.all_hidden_states] == list(range(31))
    for state in complete.all_hidden_states:
        assert list(state.values) == pytest.approx(expected[state.position].tolist(), abs=1e-2)


def test_logprobs_that_the_scheduler_would_hold_back_are_counted(server):
    everything = {"return_logprob": True, "top_logprobs_num": 50257, "sampling": {"n": 128}}
    code, details = failure(server.stream, tokens=100, stream=False, **everything)
    assert (code, "before the scheduler sends any" in details) == ("INVALID_ARGUMENT", True)


@pytest.mark.parametrize("with_traffic", [False, True])
def test_a_model_that_turns_to_nan_is_not_ready_until_it_heals(server, with_traffic):
    def no_answer_is_given():
        return not with_traffic or outcome(server.stream(sampling=SAMPLED)) == "INTERNAL"

    with server.fault(nan=True):
        holds_until(no_answer_is_given, lambda: server.check("readiness") is False, 2 * STALL)
        assert "not finite" in server.reason("readiness")
        holds_for(lambda: no_answer_is_given() and server.check("readiness") is False, STALL)
    server.wait_ready(2 * STALL)
    assert list(server.generate(encode(PROMPT)).output_ids) == reference(PROMPT, 4)


def test_unstreamed_steps_of_under_half_the_timeout_stay_ready(server):
    with server.fault(step_time=0.4 * STALL):
        answer = server.stream(tokens=100, stream=False)
        holds_for(lambda: server.check("readiness"), 4 * STALL)
        answer.cancel()
    wait_until(lambda: server.states() == ["idle"])
