"""Where admin calls meet each other, and restarts, on a real scheduler."""

import contextlib
import re
import shutil
from pathlib import Path

import pytest

from smg_grpc_servicer.ipc import calls
from tests.support import meetings
from tests.support.faults import FaultyServer
from tests.support.meetings import *  # noqa: F403
from tests.support.models import greedy_reference, reference_model, retrained, tiny_llama
from tests.support.readers import Reader
from tests.support.waiting import wait_until


class RealRig(meetings.Rig):
    drain_delay = 3

    def __init__(self, directory, running):
        self._models = [tiny_llama(), retrained(tiny_llama(), directory / "other")]
        self.adapter, self.start_folder = f"{tiny_llama()}/adapter", directory / "start"
        self.write(self.start_folder, 0)
        flags = (
            *("--model-path", self.start_folder, "--engine-restarts", 20, "--standby", "on"),
            *("--control-timeout", 5, "--drain-delay", self.drain_delay, "--enable-metrics"),
            *("--max-queued-requests", 2, "--chunked-prefill-size", 16),
            *("--enable-lora", "--max-lora-rank", 8),
            *("--lora-target-modules", "o_proj"),
        )
        options = {"env": {"OMP_NUM_THREADS": "1"}}
        server = FaultyServer(directory, *flags, always={"step_time": 0.02}, **options)
        self.server = running.enter_context(server).wait_ready()

    def write(self, folder, weights):
        shutil.copytree(self._models[weights], folder, dirs_exist_ok=True)

    def tokens_of(self, weights, count):
        return greedy_reference(reference_model(self._models[weights]), meetings.PROMPT, count)

    def inject(self, blocked=False, **faults):
        self.server.inject(blocks=blocked, **faults)


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    with contextlib.ExitStack() as running:
        yield RealRig(tmp_path_factory.mktemp("meetings"), running)


@pytest.fixture
def rig(shared_rig):
    return shared_rig.reset()


@pytest.fixture
def fresh_rig(tmp_path):
    with contextlib.ExitStack() as running:
        yield RealRig(tmp_path, running)


def test_an_update_that_sglang_refuses_untouched_leaves_the_server_ready(rig):
    with rig.server.fault(shares_weights=True):
        assert meetings.refusal(rig.update, 1) == "FAILED_PRECONDITION"
    assert (rig.server.check("readiness"), rig.served()) == (True, 0)


def test_more_requests_are_retracted_than_the_queue_would_take(rig):
    streams = [rig.begun(100) for _ in range(5)]
    rig.server.admin(calls.Pause("retract"))
    assert not any(each.done for each in streams)
    rig.server.admin(calls.Continue())
    assert [list(each.completes()[0].output_ids) for each in streams] == [rig.tokens_of(0, 100)] * 5


def test_a_prefill_that_is_aborted_in_a_pause_does_not_go_on(rig, tmp_path):
    server, counts = rig.server, tmp_path / "counts"
    counts.touch()
    server.inject(counts_tokens_in=str(counts), step_time=0.1)
    stream = Reader(server.stream(range(1000, 1900)))
    wait_until(lambda: counts.read_text().count("16") > 2)
    server.admin(calls.Pause("in_place"))
    server.admin(calls.Pause("abort"))
    assert stream.completes()[0].finish_reason == "abort"
    counts.write_text("")
    server.admin(calls.Continue())
    assert rig.served() == 0
    assert max(map(int, counts.read_text().split())) <= len(meetings.PROMPT)


def test_a_runs_series_and_files_end_with_it(rig):
    server = rig.server

    def footprint():
        assert rig.served() == 0
        folder = Path(server.wait_standby().status().admin_socket).with_name("metrics")
        pids = set(map(int, re.findall(r'pid="(\d+)"', server.scrape())))
        assert pids <= {process.pid for process in server.family()}
        return len(list(folder.rglob("*.db"))), server.metric("sglang:realtime_tokens_total")

    files, tokens = footprint()
    rig.crash_and_wait()
    server.wait_ready()
    files_after, tokens_after = footprint()
    assert files_after <= files
    assert tokens_after > tokens
