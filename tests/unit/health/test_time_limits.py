"""Timeouts follow the start. docs/recovery.md has the same example."""

import pytest
from msgspec.structs import astuple

from smg_grpc_servicer.health.engine_run import Incident
from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.health.time_limits import time_limits, usual_seconds
from smg_grpc_servicer.settings import Settings


def started(load, warmup):
    lifecycle = Lifecycle(0)
    for event in ("loaded", "restored", "warmed", "tried", "resumed"):
        lifecycle.on(event, load if event in ("loaded", "restored") else load + warmup)
    return lifecycle


@pytest.mark.parametrize(
    ("load", "warmup", "is_in_a_pair", "is_updated", "expected"),
    [
        (4, 1, False, False, (120, 240, 600, 600)),
        (4, 1, True, False, (120, 240, 1800, 600)),
        (600, 60, False, False, (1320, 2640, 1200, 1200)),
        (600, 60, False, True, (2520, 5040, 1200, 1200)),
    ],
)
def test_defaults(load, warmup, is_in_a_pair, is_updated, expected):
    lifecycle = started(load, warmup)
    limits = time_limits(Settings(), lifecycle, is_in_a_pair=is_in_a_pair, is_updated=is_updated)
    assert astuple(limits) == expected


def test_given_values_stay():
    settings = Settings(restart_timeout=1, resume_timeout=2, warmup_timeout=3, control_timeout=4)
    limits = time_limits(settings, started(600, 60), is_in_a_pair=True, is_updated=True)
    assert astuple(limits) == (1, 2, 3, 4)


def test_a_quick_restart_changes_what_is_expected_and_not_what_is_allowed():
    lifecycle, usual = started(600, 60), []
    for number, now in ((1, 1000), (2, 2000)):
        lifecycle.end_run(Incident("crash", ""), now)
        lifecycle.on("gone", now)
        lifecycle.begin_run(number)
        usual.append(usual_seconds(lifecycle, is_updated=False))
        lifecycle.on("loaded", now + 30)
    assert usual == [600, 30]
    assert time_limits(Settings(), lifecycle, is_in_a_pair=False, is_updated=False).restart == 1320
