"""The check's route for GPUs, on readings that are made up."""

import itertools
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from smg_grpc_servicer.selftest import memory
from smg_grpc_servicer.selftest.findings import CheckError, DoesNotApplyError


def subject(idle, *readings):
    used = itertools.chain(readings, itertools.repeat(readings[-1]))
    return SimpleNamespace(
        server=SimpleNamespace(stop=AsyncMock(), family=set(), instance_ids=set()),
        offline=SimpleNamespace(used_gpu_mib=AsyncMock(side_effect=used)),
        idle_gpu_mib=idle,
        args={"device": "cuda"},
    )


async def test_memory_that_comes_back_late_passes_whatever_another_gpu_does():
    finding = await memory.memory(subject([500, 0], [70500, 0], [9000, 0], [510, 40000]))
    assert (finding.result, finding.figures) == ("passed", {"taken_mib": 70000})


@pytest.mark.parametrize(
    ("readings", "words"),
    [(([9000, 9000], [0, 600]), "GPU 1 has 600 MiB more"), (([0, 0],), "proves nothing")],
)
async def test_memory_that_stays_or_never_rose_fails(monkeypatch, readings, words):
    monkeypatch.setattr(memory, "_SECONDS_TO_GIVE_BACK", 0)
    with pytest.raises(CheckError, match=words):
        await memory.memory(subject([0, 0], *readings))


async def test_memory_that_cannot_be_read_does_not_pass():
    with pytest.raises(DoesNotApplyError, match="Insufficient Permissions"):
        await memory.memory(subject("Insufficient Permissions", []))
