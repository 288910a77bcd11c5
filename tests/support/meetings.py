"""Where admin calls meet each other, and restarts. A test module imports these, and gives a `rig`.

Each leaves its server serving, so that one server can take them in any order.
"""

import os
import secrets
import shutil
import signal
import time

import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc import calls
from tests.support.calls import failure
from tests.support.readers import Reader, in_background
from tests.support.waiting import holds_for, wait_until

PROMPT = [11, 222, 333, 44]
LONG = 1000
RESTART = 120


class Rig:
    """A subclass has `server`, `drain_delay`, `adapter`, `start_folder`, `write`, `tokens_of`
    and `inject`. Weights are 0 or 1."""

    def folder(self, weights):
        folder = self.server.log_path.with_name(f"weights-{secrets.token_hex(4)}")
        self.write(folder, weights)
        return str(folder)

    def served(self):
        tokens = list(self.server.generate(PROMPT, 4).output_ids)
        return [self.tokens_of(weights, 4) for weights in (0, 1)].index(tokens)

    def begun(self, tokens=LONG, **fields):
        reader = Reader(self.server.stream(PROMPT, tokens, timeout=400, **fields))
        wait_until(lambda: reader.responses, 30)
        return reader

    def update(self, weights, **options):
        return self.server.admin(calls.UpdateWeights(self.folder(weights), **options))

    def crash_and_wait(self):
        self.server.kill()
        wait_until(lambda: self.server.status().phase == "serving", RESTART)

    def reset(self):
        self.inject()
        self.server.admin(calls.Uncordon())
        self.server.admin(calls.Continue())
        wait_until(lambda: self.server.status().phase == "serving", RESTART)
        self.update(0, abort_all_requests=True)
        return self


def refusal(call, *args, **kwargs):
    with pytest.raises(RequestError) as caught:
        call(*args, **kwargs)
    return caught.value.code


def waits_for_requests(rig, count=1):
    def updates():
        events = rig.server.history("control")
        return [each for each in events if each.ongoing and each.summary.startswith("update")]

    wait_until(lambda: len(updates()) == count)


def test_an_update_that_fails_late_fails_alone(rig):
    rig.inject(update_blocked=True)
    assert refusal(rig.update, 1) == "DEADLINE_EXCEEDED"
    rig.inject(update_fails=True)
    wait_until(lambda: rig.server.history("control")[-1].reason.startswith("failed"))
    rig.server.wait_ready(30)
    assert rig.served() == 0


def test_two_updates_behind_a_long_stream_give_up(rig):
    stream = rig.begun()
    updates = [in_background(refusal, rig.update, 1) for _ in range(2)]
    assert [each.result() for each in updates] == ["DEADLINE_EXCEEDED"] * 2
    assert (rig.served(), stream.done) == (0, False)
    stream.call.cancel()


def test_a_folder_that_is_written_over_is_never_served_under_the_old_name(rig):
    server, folder = rig.server, rig.folder(1)
    server.admin(calls.UpdateWeights(folder, weight_version="one"))
    weights_id = wait_until(lambda: server.status().weights_id)
    assert server.metric("weights_info", weight_version="one", weights_id=weights_id) == 1
    stream = rig.begun()
    rig.write(folder, 0)
    rig.crash_and_wait()
    assert stream.status() == "UNAVAILABLE"
    assert "no longer has the weights that were served" in server.reason("readiness")
    assert (server.check("liveness"), failure(server.stream)[0]) == (True, "UNAVAILABLE")
    shutil.rmtree(folder)
    holds_for(lambda: server.check("readiness") is False, 1.5)
    rig.write(folder, 1)
    server.wait_ready(30)
    assert (rig.served(), server.status().weights_id) == (1, weights_id)
    rig.update(0)
    assert wait_until(lambda: server.status().weights_id) != weights_id


def test_a_second_crash_does_not_hide_that_the_files_have_changed(fresh_rig):
    rig, server = fresh_rig, fresh_rig.server
    stream = rig.begun()
    rig.inject(blocked=True)
    rig.write(rig.start_folder, 1)
    server.kill()
    wait_until(lambda: server.status().warmup.workers[0].state == "running", RESTART)
    server.kill()
    rig.inject()
    assert stream.status() == "UNAVAILABLE"
    assert stream.tokens() == rig.tokens_of(0, len(stream.tokens()))
    server.wait_ready(RESTART)
    assert rig.served() == 1


def test_a_pause_keeps_its_mode_through_a_crash_and_an_abort_ends_what_is_held(rig):
    stream = rig.begun()
    rig.server.admin(calls.Pause("in_place"))
    rig.crash_and_wait()
    assert rig.server.status().paused == "in_place"
    assert refusal(rig.update, 1) == "FAILED_PRECONDITION"
    rig.update(1, abort_all_requests=True)
    (complete,) = stream.completes()
    assert (complete.finish_reason, list(complete.output_ids)) == ("abort", stream.tokens())
    rig.server.admin(calls.Continue())
    assert rig.served() == 1


def test_trials_under_a_pause_send_no_token_and_an_abort_ends_their_suspects(rig):
    server, streams = rig.server, [rig.begun(), rig.begun()]
    server.admin(calls.Pause("in_place"))
    wait_until(lambda: server.states() == ["paused"])
    restarts, had = server.status().recovery.restarts, [each.tokens() for each in streams]
    os.kill(server.pids("scheduler")[0], signal.SIGUSR1)
    server.wait_restarts(restarts + 1)
    wait_until(lambda: server.states() == ["paused"], RESTART)
    assert "restart: trials" in server.log
    assert [each.tokens() for each in streams] == had
    rig.update(1, abort_all_requests=True)
    assert [each.completes()[0].finish_reason for each in streams] == ["abort"] * 2


def test_a_cordon_waits_until_no_request_can_come(rig):
    server = rig.server
    rig.inject(blocked=True)
    server.kill()
    began = time.monotonic()
    server.admin(calls.Cordon(wait=60))
    assert time.monotonic() - began >= rig.drain_delay
    rig.inject()
    wait_until(lambda: server.status().phase == "serving", RESTART)
    wait_until(lambda: failure(server.stream) == ("UNAVAILABLE", "cordoned"))


def test_a_pause_that_aborts_passes_an_update_that_waits(rig):
    stream = rig.begun()
    update = in_background(rig.update, 1)
    waits_for_requests(rig)
    rig.server.admin(calls.Pause("abort"))
    assert stream.completes()[0].finish_reason == "abort"
    assert update.result() == "the weights are updated"
    rig.server.admin(calls.Continue())
    assert rig.served() == 1


def test_a_request_that_waits_out_a_pause_keeps_no_adapter_loaded(rig):
    server = rig.server
    server.admin(calls.LoadAdapter("mine", rig.adapter))
    server.admin(calls.Pause())
    waiting = Reader(server.stream(lora_id="mine"))
    wait_until(lambda: server.status().requests_in_flight == 1)
    server.admin(calls.UnloadAdapter("mine"))
    assert waiting.status() == "INVALID_ARGUMENT"
    assert not server.stub.ListLoadedLoRAAdapters(
        pb.ListLoadedLoRAAdaptersRequest()
    ).loaded_adapters


def test_an_abort_does_not_wait_for_a_frozen_request_manager(rig):
    stream = rig.begun(request_id="mine")
    with rig.server.frozen("manager"):
        assert rig.server.stub.Abort(pb.AbortRequest(request_id="mine"), timeout=5).success
        wait_until(lambda: stream.done, 5)
    assert stream.completes()[0].finish_reason == "abort"
