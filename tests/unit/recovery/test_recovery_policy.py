"""The decisions of a recovery, on an injected clock."""

import os
import tracemalloc

import pytest

from smg_grpc_servicer.ipc.batch_record import BatchRecord, BatchRecords, InHand
from smg_grpc_servicer.recovery.policy import (
    Quarantine,
    RestartBudget,
    Size,
    Suspicion,
    tokens_to_replay,
)
from smg_grpc_servicer.worker.requests.kept import Kept, fingerprint, why_not_continuable
from smg_grpc_servicer.worker.validation import Revalidator, validate_generate
from tests.scripted.engine import scripted_facts
from tests.support.calls import generate_request

FACTS = scripted_facts(vocab_size=50_257)


def work(*args, **fields):
    return validate_generate(generate_request(*args, **fields), FACTS, 1 << 20)


def spent(budget, run, now):
    if can := budget.can_spend(now):
        budget.spend(run, now)
    return can


def test_restarts_come_back_an_hour_after_each():
    budget, times = RestartBudget(2), (0, 100, 3599, 3600, 3699, 3700)
    assert [spent(budget, run, at) for run, at in enumerate(times)] == [1, 1, 0, 1, 0, 1]
    assert not RestartBudget(0).can_spend(0)


def test_restarts_that_led_to_a_conviction_come_back_and_no_others():
    budget = RestartBudget(3)
    assert all(spent(budget, run, 0) for run in range(3))
    budget.excuse([1, 2])
    assert (budget.can_spend(0), budget.left(0)) == (True, 0)
    assert (budget.give_back(), budget.left(0), budget.give_back()) == (2, 2, 0)


def test_a_quarantine_ends_after_an_hour():
    quarantine = Quarantine()
    quarantine.add(b"a", 10)
    assert (quarantine.current(3609), quarantine.current(3610)) == ([b"a"], [])


AT_50 = {0: InHand(0, 48, [7, 8])}


def test_a_kill_convicts_only_the_second_time():
    nominated = Suspicion().after_failure(0, 48, AT_50, ())
    killed_once = nominated.after_failed_trial(1, is_lone_kill=True)
    beside_another = nominated.after_failed_trial(1, is_lone_kill=False)
    verdicts = [
        each.is_convicted_by(killed=True) for each in (nominated, beside_another, killed_once)
    ]
    assert verdicts == [False, False, True]
    assert (nominated.is_convicted_by(killed=False), killed_once.runs) == (True, (0, 1))


def test_getting_past_the_failure_clears_a_request():
    suspicion = Suspicion().after_failure(0, 0, AT_50, ())
    assert [suspicion.stands(tokens) for tokens in (0, 58, 59)] == [True, True, False]
    assert [suspicion.after_failure(1, at, {}, ()).runs for at in (58, 59)] == [(0, 1), (1,)]


def test_a_request_in_no_batch_is_a_suspect_after_two_failures_that_nothing_explains():
    once = Suspicion().after_failure(0, 0, {}, ())
    assert not once.stands(0)
    assert [once.after_failure(2, 0, {}, runs).stands(0) for runs in ((), (0, 1))] == [True, False]


@pytest.mark.parametrize(
    ("in_hand", "expected"),
    [
        (None, [1, 2]),
        (InHand(0, 0, []), [1, 2]),
        (InHand(0, 3, [4, 5]), [1, 2, 3, 4]),
        (InHand(0, 2, [3, 4, 5]), [1, 2, 3, 4]),
        (InHand(0, 4, []), [1, 2, 3]),
        (InHand(0, 4, [5, 6]), [1, 2, 3, 0, 5]),
    ],
)
def test_a_replay_begins_one_token_before_the_noted_position(in_hand, expected):
    assert tokens_to_replay([1, 2, 3], in_hand) == expected


def test_a_blank_vouches_for_a_few_of_its_rank_that_are_not_larger():
    blank = Size(0, 1, 1000)
    others = [Size(0, 1, 1001), Size(0, 1, 499), Size(1, 1, 1000), Size(0, 2, 1000)]
    assert not any(blank.vouches_for(each, 0) for each in others)
    assert [blank.vouches_for(Size(0, 1, 500), since) for since in (7, 8)] == [True, False]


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
    kept = Kept(request, wanted, FACTS, validate)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept.work() == wanted
    assert size < own_bytes + 256


def test_a_shorter_record_replaces_a_longer_one_and_a_torn_one_is_empty():
    record, records = BatchRecord(), BatchRecords()
    records.open(record.path, 1)
    assert records.read() == {}
    record.write({"a": (1, []), "b": (2, [3])})
    assert records.read() == {"a": InHand(1, 1, []), "b": InHand(1, 2, [3])}
    record.write({"d": (0, [])})
    assert (list(records.read([1])), records.read([0])) == (["d"], {})
    with open(record.path, "r+b") as file:
        os.pwrite(file.fileno(), b"e", 10)
    assert records.read() == {}
    records.close()
