import copy
import shutil
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc import calls
from tests.support.calls import completes, failure
from tests.support.checkpoints import checkpoint, renamed
from tests.support.models import greedy_reference, reference_model, tiny_llama
from tests.support.server import Server

pytestmark = pytest.mark.patient
PROMPT = [11, 222, 3333, 44]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    command = (Path(sys.executable).with_name("sglang"), "serve", "--model-type", "smg")
    flags = ("--lora-paths", f"first={tiny_llama()}/adapter")
    flags += ("--max-loaded-loras", 2, "--max-loras-per-batch", 2, "--open-admin", "on")
    with Server(
        tmp_path_factory.mktemp("lora"),
        "--model-path",
        tiny_llama(),
        *flags,
        command=command,
    ) as server:
        yield server.wait_ready()


def adapted_tokens(adapter=None, prompt=PROMPT):
    model = copy.deepcopy(reference_model(tiny_llama()))
    weights = load_file(f"{adapter or tiny_llama() + '/adapter'}/adapter_model.safetensors")
    for number, layer in enumerate(model.model.layers):
        name = f"base_model.model.model.layers.{number}.self_attn.o_proj.lora_%s.weight"
        layer.self_attn.o_proj.weight.data += weights[name % "B"] @ weights[name % "A"]
    return greedy_reference(model, prompt, 6)


def test_llama_runs_on_a_plain_cpu(server):
    assert list(server.generate(PROMPT, 6).output_ids) == greedy_reference(
        reference_model(tiny_llama()), PROMPT, 6
    )


def test_a_preloaded_adapter_is_listed_and_applied(server):
    (adapter,) = server.stub.ListLoadedLoRAAdapters(
        pb.ListLoadedLoRAAdaptersRequest()
    ).loaded_adapters
    assert (adapter.lora_name, adapter.lora_id) == ("first", "first")
    adapted = list(server.generate(PROMPT, 6, lora_id=adapter.lora_id).output_ids)
    assert adapted == adapted_tokens() != list(server.generate(PROMPT, 6).output_ids)


def test_an_update_reaches_the_layers_that_adapters_wrap(server, tmp_path):
    wrapped = renamed(r"o_proj\.weight", "o_proj.base_layer.weight")
    with pytest.raises(RequestError, match=r"o_proj\.base_layer"):
        server.admin(calls.UpdateWeights(checkpoint(tiny_llama(), tmp_path / "peft", wrapped)))
    new = checkpoint(tiny_llama(), tmp_path / "new")
    server.admin(calls.UpdateWeights(new))
    expected = greedy_reference(reference_model(new), PROMPT, 6)
    assert list(server.generate(PROMPT, 6).output_ids) == expected
    server.admin(calls.UpdateWeights(tiny_llama()))
    test_a_preloaded_adapter_is_listed_and_applied(server)


def test_loading_and_unloading(server, tmp_path):
    def load(path):
        return server.stub.LoadLoRAAdapter(
            pb.LoadLoRAAdapterRequest(lora_id="id", lora_name="second", lora_path=path)
        )

    assert not load(str(tmp_path)).success
    assert "id" in load(f"{tiny_llama()}/adapter").loaded_lora_ids
    assert not load(f"{tiny_llama()}/adapter").success
    third = pb.LoadLoRAAdapterRequest(
        lora_id="3", lora_name="3", lora_path=f"{tiny_llama()}/adapter"
    )
    assert "--max-loaded-loras" in server.stub.LoadLoRAAdapter(third).message
    stream = server.stream(PROMPT, 200, lora_id="id")
    next(stream)
    unloaded = server.stub.UnloadLoRAAdapter(
        pb.UnloadLoRAAdapterRequest(lora_name="second", lora_id="id")
    )
    assert (unloaded.success, "id" in unloaded.loaded_lora_ids) == (True, False)
    (complete,) = completes(stream)
    assert (complete.completion_tokens, list(complete.output_ids[:6])) == (200, adapted_tokens())
    assert failure(server.stream, lora_id="id")[0] == "INVALID_ARGUMENT"


def changed_adapter(folder, change):
    shutil.copytree(f"{tiny_llama()}/adapter", folder)
    path = folder / "adapter_model.safetensors"
    save_file({name: change(each).clone() for name, each in load_file(path).items()}, path)
    return str(folder)


def load_as_id(server, path):
    request = pb.LoadLoRAAdapterRequest(lora_id="id", lora_name="again", lora_path=path)
    return server.stub.LoadLoRAAdapter(request)


def test_other_weights_under_an_old_id_do_not_use_the_old_cache(server, tmp_path):
    prompt = list(range(500, 540))
    other = changed_adapter(tmp_path / "other", lambda weights: weights.flip(-1))
    for path in (f"{tiny_llama()}/adapter", other):
        assert load_as_id(server, path).success
        complete = server.generate(prompt, 6, lora_id="id")
        assert (list(complete.output_ids), complete.cached_tokens) == (
            adapted_tokens(path, prompt),
            0,
        )
        assert server.stub.UnloadLoRAAdapter(pb.UnloadLoRAAdapterRequest(lora_name="again")).success


def test_an_adapter_made_for_another_width_does_not_load(server, tmp_path):
    reply = load_as_id(server, changed_adapter(tmp_path / "narrow", lambda each: each[:64, :64]))
    assert (reply.success, "does not fit the model" in reply.message) == (False, True)
    assert failure(server.stream, lora_id="id")[0] == "INVALID_ARGUMENT"
    assert load_as_id(server, f"{tiny_llama()}/adapter").success
    assert list(server.generate(PROMPT, 6, lora_id="id").output_ids) == adapted_tokens()
