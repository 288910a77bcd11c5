"""Two real replicas, steered by hand and through the real router."""

import contextlib
import json
import threading
import time
from pathlib import Path

import pytest
from smg.rl import RL
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.ipc import calls
from tests.support import checkpoints
from tests.support.checkpoints import UNFIT, check_refused, checkpoint
from tests.support.faults import FaultyServer
from tests.support.models import (
    decode,
    distilgpt2,
    encode,
    greedy_reference,
    reference_model,
    retrained,
    tiny_gpt2,
    tiny_llama,
)
from tests.support.readers import Reader, in_background
from tests.support.router import Router
from tests.support.steering import PROMPT, check_a_pause, check_an_update
from tests.support.waiting import wait_until

STALL, HANG = 2, 5
BODY = {"model": "tiny", "prompt": decode(PROMPT), "max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    flags = (
        *("--model-path", tiny_llama(), "--served-model-name", "tiny", "--open-admin", "on"),
        *("--stall-timeout", STALL, "--hang-timeout", HANG, "--release-on-stall", "on"),
        *("--enable-metrics", "--log-requests", "--log-requests-format", "json"),
    )
    options = {"always": {"step_time": 0.005}, "env": {"OMP_NUM_THREADS": "1"}}
    directory = tmp_path_factory.mktemp("replicas")
    with (
        FaultyServer(directory, *flags, **options) as first,
        FaultyServer(directory, *flags, **options) as second,
    ):
        yield first.wait_ready(), second.wait_ready()


@pytest.fixture(scope="module")
def router(replicas, tmp_path_factory):
    flags = ("--policy", "round_robin", "--model-path", distilgpt2(), "--enable-rl")
    # Workers that are added by its API, as a label needs, are otherwise taken for HTTP ones.
    flags += ("--enable-igw",)
    # As the chart sets it. By default a replica whose requests failed is left alone for a minute.
    flags += ("--cb-timeout-duration-secs", STALL)
    with Router(tmp_path_factory.mktemp("router"), None, *flags) as router:
        wait_until(router.is_listening, 60)
        for server in replicas:
            labels = {"rl.control_url": server.metrics_url}
            router.post("/workers", url=f"grpc://{server.address}", labels=labels)
        wait_until(lambda: len(router.wait_ready().get("/workers")["workers"]) == 2)
        wait_until(lambda: router.status_of("/v1/completions", **BODY) == 200, 30)
        yield router


@contextlib.contextmanager
def load_on(router):
    """Yields a list of each request's status and seconds."""
    done, outcomes = threading.Event(), []

    def client():
        while not done.is_set():
            began = time.monotonic()
            outcomes.append((router.status_of("/v1/completions", **BODY), time.monotonic() - began))

    clients = [in_background(client) for _ in range(6)]
    try:
        yield outcomes
    finally:
        done.set()
        for each in clients:
            each.result()


def until_it_serves_more(server):
    served = server.metric("rpcs_total", method="Generate", code="OK")
    wait_until(lambda: server.metric("rpcs_total", method="Generate", code="OK") > served + 5, 30)


def test_a_cordon_and_an_uncordon_fail_no_request(replicas, router):
    first, second = replicas
    with load_on(router) as outcomes:
        until_it_serves_more(first)
        assert first.command_line("cordon", "--wait", "30").stdout == "cordoned, and empty\n"
        served = first.metric("rpcs_total", method="Generate", code="OK")
        until_it_serves_more(second)
        assert first.metric("rpcs_total", method="Generate", code="OK") == served
        assert first.command_line("uncordon").returncode == 0
        until_it_serves_more(first)
    assert {status for status, _ in outcomes} == {200}


def test_a_frozen_replica_lets_go_and_its_status_remembers(replicas, router):
    first, second = replicas
    with load_on(router) as outcomes:
        until_it_serves_more(first)
        with first.frozen("scheduler"):
            frozen_at = time.time()
            wait_until(lambda: first.metric("scheduler_queued_requests") > 0)
            wait_until(lambda: first.states() == ["stalled"])
            until_it_serves_more(second)
        lasted = time.time() - frozen_at
    assert {status for status, _ in outcomes} == {200}
    assert STALL - 0.5 < max(seconds for _, seconds in outcomes) < STALL + 2
    shown = json.loads(first.wait_ready(10).command_line("status", "--json").stdout)["history"][-1]
    assert (shown["summary"], "its loop has been silent" in shown["reason"]) == (
        "rank 0 stalled",
        True,
    )
    assert shown["time_seconds"] == pytest.approx(frozen_at, abs=1)
    assert shown["duration_seconds"] == pytest.approx(lasted, abs=1.5)


def test_the_request_log_and_sglangs_series_agree_with_a_request(replicas):
    server, labels = replicas[1], {"model_name": "tiny", "engine_type": "unified"}
    wait_until(lambda: server.metric("requests_in_flight") == 0)
    cached = server.metric("sglang:cached_tokens_total", cache_source="device", **labels)
    for _ in range(2):
        server.generate(range(700, 720), request_id="logged")
    wait_until(lambda: server.log.count('"logged"') == 2)
    line = json.loads([each for each in server.log.splitlines() if '"logged"' in each][-1])
    assert (line["dp_rank"], line["prompt_tokens"], line["cached_tokens"]) == (0, 20, 19)
    wait_until(
        lambda: server.metric("sglang:cached_tokens_total", cache_source="device") == cached + 19
    )
    assert server.command_line("log-level", "warning").returncode == 0
    logged = server.log.count("Prefill batch")
    server.generate()
    server.admin(calls.SetLogLevel("info"))
    server.generate()
    wait_until(lambda: server.log.count("Prefill batch") > logged)
    assert server.log.count("Prefill batch") == logged + 1


@pytest.mark.parametrize(("mode", "seconds"), [("in_place", 2 * HANG), ("retract", 0.5)])
def test_a_pause_is_live_and_changes_no_token(replicas, mode, seconds):
    check_a_pause(replicas[0], mode, seconds)


def test_an_abort_returns_the_tokens_so_far_and_a_paused_freeze_is_seen(replicas):
    server = replicas[0]
    streamed, whole = (Reader(server.stream(PROMPT, 900, stream=each)) for each in (True, False))
    wait_until(lambda: len(streamed.tokens()) > 10)
    server.admin(calls.Pause("abort"))
    for reader in (streamed, whole):
        (complete,) = reader.completes()
        assert (complete.finish_reason, complete.output_ids[:5]) == ("abort", streamed.tokens()[:5])
    with server.frozen("scheduler"):
        wait_until(lambda: server.states() == ["stalled"], STALL + 1)
    server.admin(calls.Continue())
    server.wait_ready(10)


def test_a_bad_folder_changes_nothing(replicas, tmp_path):
    server = replicas[1]
    before = server.generate(PROMPT).output_ids
    cut_off = Path(retrained(tiny_llama(), tmp_path / "cut"), "model.safetensors")
    cut_off.write_bytes(cut_off.read_bytes()[:-100])
    without_config = Path(retrained(tiny_gpt2(), tmp_path / "bare"))
    (without_config / "config.json").unlink()
    half, pickled = (Path(retrained(tiny_llama(), tmp_path / name)) for name in ("half", "pickled"))
    (half / "model.safetensors").rename(half / "model-00001-of-00002.safetensors")
    (pickled / "model.safetensors").rename(pickled / "unused")
    (pickled / "pytorch_model.bin").write_bytes(b"no archive")
    for fields, words in [
        ({"model_path": "/no/such/folder"}, "No such file or directory"),
        ({"model_path": str(tmp_path)}, "it has no .safetensors or .bin file"),
        ({"model_path": str(cut_off.parent)}, "still being written"),
        ({"model_path": tiny_gpt2()}, "its model_type is gpt2"),
        ({"model_path": tiny_llama(), "load_format": "dummy"}, "load_format must be one of"),
        ({"model_path": str(without_config)}, "it has no config.json"),
        ({"model_path": str(half)}, "1 of its 2 shards"),
        ({"model_path": str(pickled)}, "its tensors cannot be read"),
        ({"model_path": f"{tiny_llama()}/adapter"}, "only an adapter"),
    ]:
        status, reply = server.post("/update_weights_from_disk", **fields)
        assert (status, reply["success"], words in reply["message"]) == (400, False, True), reply
    assert server.wait_ready(1).generate(PROMPT).output_ids == before


@pytest.mark.parametrize(
    "kind", ["base_layer", "orig_mod", "missing_layer", "wider", "tied", "rope_theta"]
)
def test_an_unfit_checkpoint_changes_nothing(replicas, kind, tmp_path):
    change, config, words = UNFIT[kind]
    check_refused(replicas[1], checkpoint(tiny_llama(), tmp_path, change, **config), words)


def test_weights_that_give_nan_are_taken_back(replicas, tmp_path):
    folder = checkpoint(tiny_llama(), tmp_path, checkpoints.overflowing)
    check_refused(replicas[1], folder, "not finite. The old weights are back")


def test_an_update_under_load_and_one_through_the_router(replicas, router, tmp_path):
    new = retrained(tiny_llama(), tmp_path / "new")
    fused = checkpoint(tiny_llama(), tmp_path / "fused", checkpoints.fused)
    checkpoints.resharded(fused, 125, named=126)
    check_an_update(replicas[0], fused, greedy_reference(reference_model(new), PROMPT, 8))

    rl, stream = RL(router.url), Reader(replicas[1].stream(PROMPT, 900))
    wait_until(lambda: stream.responses)
    everyone = {"selector": "engine=sglang"}
    rl.fanout("pause_generation", {"mode": "retract"}, **everyone)
    assert [server.status().paused for server in replicas] == ["retract"] * 2
    # Until the router has seen that both are unready, and must still reach them.
    wait_until(lambda: not router.is_ready())
    rl.fanout(
        "update_weights_from_disk", {"model_path": new, "weight_version": "third"}, **everyone
    )
    rl.fanout("continue_generation", {}, **everyone)
    assert stream.completes()[0].completion_tokens == 900
    for server in replicas:
        assert server.stub.GetModelInfo(pb.GetModelInfoRequest()).weight_version == "third"
    wait_until(lambda: router.status_of("/v1/completions", **BODY) == 200)
    text = router.post("/v1/completions", **BODY)["choices"][0]["text"]
    assert text == decode(greedy_reference(reference_model(new), encode(BODY["prompt"]), 8))
