"""Where admin calls meet each other, and restarts, with a scripted scheduler."""

from pathlib import Path

import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.ipc import calls
from tests.scripted.scheduler import expected_tokens
from tests.support import meetings
from tests.support.meetings import *  # noqa: F403
from tests.support.readers import in_background
from tests.support.waiting import wait_until


class ScriptedRig(meetings.Rig):
    adapter, drain_delay = "/a", 1

    def __init__(self, start, *flags):
        flags += ("--control-timeout", 2, "--drain-delay", self.drain_delay)
        self.server = start(*flags, script={"step_time": 0.02})
        self.start_folder = self.server.model

    def write(self, folder, weights):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "shift.safetensors").write_text(str(weights))

    def tokens_of(self, weights, count):
        return expected_tokens([*meetings.PROMPT, weights], count)

    def inject(self, **faults):
        off = dict.fromkeys(("blocked", "update_blocked", "update_fails"), False)
        self.server.script(wait=False, **off | faults)


@pytest.fixture
def rig(start):
    return ScriptedRig(start)


@pytest.fixture
def fresh_rig(rig):
    return rig


def test_an_update_that_crashes_the_engine_is_undone_and_spends_no_restart(rig):
    rig.inject(update_blocked=True)
    update = in_background(meetings.refusal, rig.update, 1)
    wait_until(lambda: rig.server.journal("control", name="UpdateWeights"))
    rig.crash_and_wait()
    assert (update.result(), rig.server.status().recovery.restarts_left) == ("UNAVAILABLE", 3)
    rig.server.wait_ready()
    assert rig.served() == 0


def test_held_embeds_leave_the_room_of_a_pause_to_new_ones(start):
    server = start("--is-embedding", "--max-paused-requests", 1)
    server.script(admits=False)

    def embed():
        return server.stub.Embed.future(pb.EmbedRequest(tokenized={"input_ids": [3]}), timeout=60)

    embeds = [embed() for _ in range(3)]
    wait_until(lambda: len(server.client_requests()) == 3)
    server.admin(calls.Pause())
    server.script(admits=True)
    server.kill()
    wait_until(lambda: server.states() == ["paused"] and server.status().phase == "serving")
    wait_until(lambda: "restarting" not in server.stub.HealthCheck(pb.HealthCheckRequest()).message)
    embeds.append(embed())
    wait_until(lambda: server.status().requests_in_flight == 4)
    server.admin(calls.Continue())
    assert [list(each.result().embedding) for each in embeds] == [[3]] * 4
