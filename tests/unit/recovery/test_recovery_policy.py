"""The decisions of a recovery, on an injected clock."""

import tracemalloc

import pytest

from smg_grpc_servicer.ipc.batch_record import BatchRecord, read_batches
from smg_grpc_servicer.recovery.policy import Quarantine, RestartBudget, Suspicion, fate
from smg_grpc_servicer.worker.requests.kept import Kept, fingerprint, why_not_continuable
from smg_grpc_servicer.worker.validation import Revalidator, validate_generate
from tests.scripted.engine import scripted_facts
from tests.support.calls import generate_request

FACTS = scripted_facts(vocab_size=50_257)


def work(*args, **fields):
    return validate_generate(generate_request(*args, **fields), FACTS, 1 << 20)


def test_restarts_come_back_an_hour_after_each():
    budget = RestartBudget(2)
    assert [budget.spend(at) for at in (0, 100, 3599, 3600, 3699, 3700)] == [1, 1, 0, 1, 0, 1]
    assert not RestartBudget(0).spend(0)


def test_a_quarantine_ends_after_an_hour():
    quarantine = Quarantine()
    quarantine.add(b"a", 10)
    assert (quarantine.current(3609), quarantine.current(3610)) == ([b"a"], [])


def failures_until_blamed(*, in_batch, killed):
    """Of a request that ends the engine at its fifth token, every time."""
    suspicion = Suspicion()
    for failures in range(1, 10):
        on_trial = suspicion.calls_for_a_trial(5)
        suspicion = suspicion.after_failure(5, 6, in_batch=in_batch, killed=killed)
        if fate(suspicion, 5, on_trial=on_trial, has_sent=True, releases_unsent=True) == "blame":
            return failures
    return None


@pytest.mark.parametrize(
    ("in_batch", "killed", "failures"),
    [(True, False, 2), (True, True, 3), (False, False, 3), (False, True, None)],
)
def test_a_culprit_is_found_within_three_restarts(in_batch, killed, failures):
    assert failures_until_blamed(in_batch=in_batch, killed=killed) == failures


def test_getting_past_the_failure_clears_a_request():
    suspicion = Suspicion().after_failure(0, 50, in_batch=True, killed=False)
    assert [suspicion.stands(tokens) for tokens in (50, 57, 58)] == [True, True, False]
    assert suspicion.after_failure(58, 59, in_batch=True, killed=False).strikes == 1


@pytest.mark.parametrize(
    ("in_batch", "has_sent", "releases", "expected"),
    [
        (False, False, True, "release"),
        (True, False, True, "hold"),
        (False, True, True, "hold"),
        (False, False, False, "hold"),
    ],
)
def test_who_is_released(in_batch, has_sent, releases, expected):
    suspicion = Suspicion().after_failure(0, 1, in_batch=in_batch, killed=False)
    assert (
        fate(suspicion, 0, on_trial=False, has_sent=has_sent, releases_unsent=releases) == expected
    )


def test_a_retry_has_its_requests_fingerprint_and_no_other_does():
    first = work([1, 2], request_id="a", sampling={"logit_bias": {"1": 1, "2": 2}})
    retry = work([1, 2], request_id="b", sampling={"logit_bias": {"2": 2, "1": 1}})
    assert fingerprint(first) == fingerprint(retry)
    others = [work([1, 3]), work([1, 2]), work([1, 2], 5), work([1, 2], lora_id="x"), first]
    assert len(set(map(fingerprint, others))) == len(others)


def test_penalties_go_on_only_where_the_engine_rebuilds_them():
    older, penalized = (
        scripted_facts(continues="unpenalized"),
        work(sampling={"presence_penalty": 1}),
    )
    assert why_not_continuable(penalized, FACTS) == why_not_continuable(work(), older) == ""
    assert "penalties" in why_not_continuable(penalized, older)


def test_a_kept_request_takes_about_its_own_bytes():
    request, validate = generate_request(range(20_000, 50_000)), Revalidator(FACTS, 1 << 20)
    wanted, own_bytes = validate(request.SerializeToString()), request.ByteSize()
    request.tokenized.original_text = "of no use to a scheduler" * 100
    tracemalloc.start()
    kept = Kept(request, None, validate)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept.work() == wanted
    assert size < own_bytes + 256


def test_a_shorter_record_replaces_a_longer_one(tmp_path):
    record = BatchRecord(str(tmp_path), 1)
    record.write([["a", "b"], ["b", "c"]])
    assert sorted(read_batches(str(tmp_path))) == ["a", "b", "c"]
    record.write([["d"]])
    assert (read_batches(str(tmp_path), [1]), read_batches(str(tmp_path), [0])) == (["d"], [])
