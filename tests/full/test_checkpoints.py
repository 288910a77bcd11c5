"""Every kind of checkpoint, on real schedulers of several topologies."""

import contextlib
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc import calls
from tests.support import checkpoints as made
from tests.support.calls import failure
from tests.support.checkpoints import UNFIT, check_refused, checkpoint, state_of, update
from tests.support.models import greedy_reference, reference_model, tiny_bert, tiny_llama
from tests.support.readers import Reader
from tests.support.server import Server
from tests.support.steering import PROMPT
from tests.support.waiting import holds_for, wait_until

STALL = 3
TOPOLOGIES = {
    "alone": (),
    "tensor": ("--tp-size", 2),
    "pipeline": ("--pp-size", 2),
}


@contextlib.contextmanager
def serving(directory, model, *flags):
    flags += ("--open-admin", "on", "--engine-restarts", 3, "--standby", "off")
    with Server(directory, "--model-path", model, *flags) as server:
        yield server.wait_ready()


@pytest.fixture(scope="module", params=TOPOLOGIES)
def llama(request, tmp_path_factory):
    with serving(
        tmp_path_factory.mktemp("llama"), tiny_llama(), *TOPOLOGIES[request.param]
    ) as each:
        yield each


@pytest.fixture(scope="module")
def new_tokens(tmp_path_factory):
    folder = checkpoint(tiny_llama(), tmp_path_factory.mktemp("new"))
    return greedy_reference(reference_model(folder), PROMPT, 8)


@pytest.mark.parametrize("kind", UNFIT)
def test_an_unfit_checkpoint_changes_nothing(llama, kind, tmp_path):
    change, config, words = UNFIT[kind]
    check_refused(llama, checkpoint(tiny_llama(), tmp_path, change, **config), words)


def test_an_adapter_alone_is_refused_under_any_name(llama, tmp_path):
    folder = shutil.copytree(f"{tiny_llama()}/adapter", tmp_path / "adapter")
    shutil.copy(f"{tiny_llama()}/config.json", folder)
    check_refused(llama, str(folder), "only an adapter")
    (folder / "adapter_model.safetensors").rename(folder / "model.safetensors")
    check_refused(llama, str(folder), "lora_A")


def test_a_refused_update_aborts_no_request(llama, tmp_path):
    folder = checkpoint(tiny_llama(), tmp_path, UNFIT["missing_layer"][0])
    stream = Reader(llama.stream(PROMPT, 150))
    wait_until(lambda: stream.responses)
    with pytest.raises(RequestError) as refusal:
        llama.admin(calls.UpdateWeights(folder, abort_all_requests=True))
    assert (refusal.value.code, stream.completes()[0].completion_tokens) == (
        "INVALID_ARGUMENT",
        150,
    )


def pickled(folder):
    path = Path(folder, "model.safetensors")
    torch.save(load_file(path), path.with_name("pytorch_model.bin"))
    path.unlink()
    return folder


SKIPPED = {
    "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32),
    "model.layers.2.eh_proj.weight": torch.ones(128, 256),
}
HARMLESS = {
    "transformers_version": "4.40.0",
    "dtype": None,
    "torch_dtype": "bfloat16",
    "rope_parameters": None,
    "rope_theta": 10000.0,
    "head_dim": None,
    "mlp_bias": None,
    "use_cache": False,
    "attention_dropout": 0.1,
    "pad_token_id": 5,
    "unsloth_fixed": True,
}
FIT = {
    "fused": lambda folder: checkpoint(tiny_llama(), folder, made.fused),
    "miscounted": lambda folder: made.resharded(checkpoint(tiny_llama(), folder), 125, 126),
    "skipped": lambda folder: checkpoint(tiny_llama(), folder, made.adding(**SKIPPED)),
    "harmless": lambda folder: checkpoint(tiny_llama(), folder, **HARMLESS),
    "pickled": lambda folder: pickled(checkpoint(tiny_llama(), folder)),
    "doubles": lambda folder: checkpoint(
        tiny_llama(), folder, made.changed(made.DOWN, torch.Tensor.double)
    ),
}


@pytest.mark.parametrize("kind", FIT)
def test_a_checkpoint_that_loads_whole_passes(llama, new_tokens, kind, tmp_path):
    before = state_of(llama)[0]
    assert update(llama, FIT[kind](tmp_path), kind) == (200, "the weights are updated")
    assert state_of(llama) == ([new_tokens], kind, True)
    assert update(llama, tiny_llama())[0] == 200
    assert state_of(llama)[0] == before != [new_tokens]


@pytest.mark.parametrize(
    ("change", "words"),
    [(made.with_nan, "NaN or infinity in model.embed_tokens"), (made.overflowing, "not finite")],
)
def test_weights_that_give_nan_are_taken_back(llama, change, words, tmp_path):
    check_refused(llama, checkpoint(tiny_llama(), tmp_path, change), words)


def test_retracted_requests_wait_out_the_trial_and_never_meet_bad_weights(llama, tmp_path):
    folder = checkpoint(tiny_llama(), tmp_path, made.overflowing)
    expected = list(llama.generate(PROMPT, 150).output_ids)
    stream = Reader(llama.stream(PROMPT, 150))
    wait_until(lambda: stream.responses)
    llama.admin(calls.Pause("retract"))
    status, message = update(llama, folder)
    assert (status, "not finite. The old weights are back" in message) == (400, True), message
    so_far = len(stream.tokens())
    assert update(llama, tiny_llama()) == (200, "the weights are updated")
    assert (llama.status().paused, len(stream.tokens())) == ("retract", so_far)
    assert so_far < 150
    llama.admin(calls.Continue())
    assert list(stream.completes()[0].output_ids) == expected
    llama.wait_ready(10)


def test_requests_paused_in_place_leave_only_the_scan(llama, tmp_path):
    folder = checkpoint(tiny_llama(), tmp_path, made.with_nan)
    expected = list(llama.generate(PROMPT, 150).output_ids)
    stream = Reader(llama.stream(PROMPT, 150))
    wait_until(lambda: stream.responses)
    llama.admin(calls.Pause("in_place"))
    assert update(llama, folder, flush_cache=False)[0] == 400
    status, message = update(llama, tiny_llama(), flush_cache=False)
    assert (status, "no token was tried" in message) == (200, True)
    llama.admin(calls.Continue())
    assert list(stream.completes()[0].output_ids) == expected
    llama.wait_ready(10)


def test_nan_with_no_way_back_serves_nothing_until_it_is_mended(tmp_path, new_tokens):
    timeouts = ("--stall-timeout", STALL, "--hang-timeout", 2 * STALL)
    with serving(tmp_path, tiny_llama(), *timeouts) as server:

        def break_it():
            """As a trainer that keeps one folder does."""
            folder = checkpoint(tiny_llama(), tmp_path / "latest")
            assert update(server, folder, "good")[0] == 200
            assert state_of(server.wait_ready(5)) == ([new_tokens], "good", True)
            Path(folder).rename(tmp_path / "kept")
            bad = checkpoint(tiny_llama(), tmp_path / "latest", made.overflowing)
            status, message = update(server, bad, "bad")
            assert (status, "their files have changed" in message) == (500, True), message
            wait_until(lambda: "are unusable" in server.reason("readiness"))
            assert failure(server.stream)[0] == "UNAVAILABLE"
            assert server.status().weight_version == "good"
            shutil.rmtree(bad)
            (tmp_path / "kept").rename(bad)

        break_it()
        holds_for(
            lambda: server.check("liveness") and not server.status().recovery.restarts, 3 * STALL
        )
        break_it()
        server.admin(calls.RestartEngine())
        assert state_of(server.wait_ready()) == ([new_tokens], "good", True)

        # A restart must not load what an update would be refused for.
        check_refused(
            server, checkpoint(tiny_llama(), tmp_path / "latest", made.without("norm")), "unloaded"
        )
        server.kill()
        wait_until(lambda: "no longer has the weights" in server.reason("readiness"), 200)
        assert (server.check("liveness"), failure(server.stream)[0]) == (True, "UNAVAILABLE")


def test_a_server_on_random_weights_has_nothing_to_compare_with(tmp_path, new_tokens):
    model = shutil.copytree(tiny_llama(), tmp_path / "model")
    with serving(tmp_path, model, "--load-format", "dummy") as server:
        # While its folder has weights, those stand in.
        wide = checkpoint(tiny_llama(), tmp_path / "wide", UNFIT["wider"][0])
        assert "the running model's is" in update(server, wide, load_format="auto")[1]
        (model / "model.safetensors").unlink()
        for kind in ("base_layer", "missing_shard", "wider", "narrower", "tied_in_silence"):
            folder = checkpoint(tiny_llama(), tmp_path / kind, UNFIT[kind][0])
            assert update(server, folder, load_format="auto")[0] == 400, kind
        bad = checkpoint(tiny_llama(), tmp_path / "bad", made.overflowing)
        assert update(server, bad, load_format="auto")[0] == 500
        good = checkpoint(tiny_llama(), tmp_path / "good", made.fused)
        assert update(server, good, load_format="auto")[0] == 200
        assert state_of(server.wait_ready(5)) == ([new_tokens], "new", True)


def test_an_embedding_model_tries_a_vector(tmp_path):
    def state(server):
        vector = server.stub.Embed(pb.EmbedRequest(tokenized={"input_ids": [101, 2000, 102]}))
        return list(vector.embedding), server.status().weight_version, server.check("readiness")

    with serving(tmp_path, tiny_bert(), "--is-embedding") as server:
        for change, words in ((made.overflowing, "not finite"), (made.without("key"), "unloaded")):
            check_refused(server, checkpoint(tiny_bert(), tmp_path / "bad", change), words, state)
        before = state(server)
        assert update(server, checkpoint(tiny_bert(), tmp_path / "good"))[0] == 200
        assert state(server)[0] != before[0]


def test_a_decode_server_is_not_misled_by_the_nan_in_its_cache(tmp_path):
    flags = ("--disaggregation-mode", "decode", "--disaggregation-transfer-backend", "fake")
    flags += ("--disaggregation-decode-retraction-backup", "none")
    with serving(tmp_path, tiny_llama(), *flags) as server:
        bad = checkpoint(tiny_llama(), tmp_path / "bad", made.overflowing)
        for pause in (calls.Continue(), calls.Pause("abort")):
            server.admin(pause)
            status, message = update(server, bad)
            assert (status, "The old weights are back" in message) == (400, True), message
        assert update(server, checkpoint(tiny_llama(), tmp_path / "good"))[0] == 200
        server.admin(calls.Continue())
        assert server.wait_ready(10).generate(PROMPT).completion_tokens == 4
