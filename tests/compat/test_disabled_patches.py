"""A real scheduler with as few of our patches as it can have."""

import pytest

from smg_grpc_servicer.patch_table import OPTIONAL
from tests.support.calls import failure
from tests.support.faults import FaultyServer
from tests.support.models import greedy_reference, lively_gpt2, reference_model
from tests.support.server import run_cli

pytestmark = pytest.mark.patient

PROMPT = (5, 6, 7)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--model-path", lively_gpt2(), "--disable-patches", "all")
    with FaultyServer(tmp_path_factory.mktemp("bare"), *flags) as server:
        yield server.wait_ready()


def test_it_gives_the_models_tokens(server):
    expected = greedy_reference(reference_model(lively_gpt2()), PROMPT, 12)
    assert list(server.generate(PROMPT, 12, return_logprob=True).output_ids) == expected


def test_the_log_and_status_give_each_cost(server):
    costs = {name: patch.cost for name, patch in OPTIONAL.items()}
    assert {each.name: each.cost for each in server.status().disabled_patches} == costs
    for name, cost in costs.items():
        assert f"the patch {name} is off: {cost}" in server.log
    assert "queue times are not measured" in server.command_line("status").stdout


def test_the_guard_is_really_off(server):
    with server.fault(nan=True):
        assert list(server.generate(PROMPT, 3).output_ids) == [0, 0, 0]


def test_an_update_is_refused_by_the_patchs_name(server):
    run = run_cli("update-weights", lively_gpt2(), server.health_address)
    assert (run.returncode, "weight_updates" in run.stderr) == (1, True), run.stderr


def test_a_restart_ends_a_stream_that_has_begun_and_does_not_repeat_it(server):
    with server.fault(step_time=0.05):
        stream = server.stream(PROMPT, 500)
        next(stream)
        server.kill()
    assert failure(list, stream)[0] == "UNAVAILABLE"
    assert server.wait_ready().generate(PROMPT, 2).completion_tokens == 2


def test_a_patch_that_another_needs_is_refused_at_once():
    run = run_cli("serve", "--model-path", "m", "--disable-patches", "continuations")
    assert (run.returncode, "needed by batches" in run.stderr) == (1, True), run.stderr
