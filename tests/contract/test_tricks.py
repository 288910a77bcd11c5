"""Each trick leans on how gRPC behaves, and would stop working in silence."""

import os

import psutil

from tests.support.calls import completes
from tests.support.faults import PLUGINS
from tests.support.server import ROOT


def test_a_real_worker_corks_writes_eagerly_and_batches_its_poller(start, tmp_path):
    uses = tmp_path / "uses"
    env = {"PYTHONPATH": f"{PLUGINS / 'counting'}:{ROOT}", "USES": str(uses)}
    server = start(script={"step_time": 0.02}, env=env)
    streams = [server.stream(tokens=50) for _ in range(16)]
    assert [completes(stream)[0].completion_tokens for stream in streams] == [50] * 16
    noted = uses.read_text().split()
    assert noted.count("cork") > 25
    assert noted.count("eager") > 16 * 25
    threads = psutil.Process(*server.pids("worker")).threads()
    assert [os.sched_getscheduler(each.id) for each in threads].count(os.SCHED_BATCH) == 1
