import fcntl
import gc
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc.facts import SampleImage, Vision
from smg_grpc_servicer.ipc.work import Tensor
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.shm.args_segment import try_lock
from smg_grpc_servicer.worker.validation import validate_generate
from smg_grpc_servicer.worker.warmup import WarmupRunner
from smg_grpc_servicer.worker.warmup_plan import Step, build_request, feature_steps, plan_steps
from tests.scripted.engine import scripted_facts


def shapes(facts, engine_shapes=True):
    return [step[1:3] for step in plan_steps(facts, Settings(), engine_shapes=engine_shapes)]


def test_the_ladder_stays_within_the_models_limits():
    facts = scripted_facts(device="cuda", max_input_tokens=1018, max_batch=10)
    assert shapes(facts) == [(8, 1), (8, 4), (8, 10), (128, 1), (512, 1), (1014, 1)]
    assert shapes(facts, engine_shapes=False) == [(8, 1)]
    assert shapes(scripted_facts(device="cpu")) == [(8, 1), (8, 2)]


def test_every_rank_gets_an_image_where_the_model_takes_them():
    sample = SampleImage([1, 9], Tensor("float32", [1], bytes(4)), {}, (1, 1))
    facts = scripted_facts(
        dp_size=2, vision=Vision(shared_memory=True, sample=sample, fixed_size=True)
    )
    steps = [step for step in plan_steps(facts, Settings(), engine_shapes=False) if step.with_image]
    assert [step.dp_rank for step in steps] == [0, 1]
    assert len(plan_steps(facts, Settings(warmup_image="off"), engine_shapes=False)) == 2
    assert validate_generate(build_request(steps[0], facts), facts, 1).images.spans == [(1, 1)]


async def test_the_lock_covers_the_requests_only_and_the_hook_precedes_the_freeze(
    tmp_path, monkeypatch
):
    lock, events = tmp_path / "lock", []
    lock.touch()

    def note(event):
        with lock.open("rb") as other:
            events.append((event, "free" if try_lock(other, fcntl.LOCK_EX) else "held"))

    async def generate(*arguments, **options):
        note("request")

    async def hook():
        note("hook")

    monkeypatch.setattr(gc, "freeze", lambda: note("freeze"))
    runner = WarmupRunner(Settings(), 600, lambda: None)
    await runner.run(
        SimpleNamespace(facts=scripted_facts(), generate=generate), [Step(0)], str(lock), hook
    )
    assert events == [("request", "held"), ("hook", "free"), ("freeze", "free")]
    assert (runner.progress().state, runner.progress().steps_done) == ("done", 1)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
async def test_status_names_what_ran_and_what_did_not(device):
    facts, sent = scripted_facts(device=device), []
    settings = Settings(warmup_budget=0, warmup_prompt_lengths=[128], warmup_batch_sizes=[])

    async def generate(request, *arguments, **options):
        sent.append(request.sampling_params.repetition_penalty > 0)
        if request.sampling_params.regex:
            raise RequestError("INVALID_ARGUMENT", "no grammar backend")

    steps = plan_steps(facts, settings, engine_shapes=True) + feature_steps(facts, settings)
    runner = WarmupRunner(settings, 600, lambda: None)
    await runner.run(SimpleNamespace(facts=facts, generate=generate), steps, None, AsyncMock())
    progress = runner.progress()
    assert (progress.state, progress.steps_run[0]) == ("done", "1 x 8 tokens")
    assert progress.steps_skipped[-2:] == ["grammar", "1 x 128 tokens"]
    assert ("repetition penalty" in progress.steps_run) == (device == "cuda")
    assert ("repetition penalty" in progress.steps_skipped) == (device == "cpu")
    assert sum(sent) == (3 if device == "cuda" else 0)
