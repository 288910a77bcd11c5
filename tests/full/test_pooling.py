"""Every module that may follow the transformer, against sentence-transformers' own. No server."""

import itertools
import json

import pytest
import torch
from safetensors.torch import save_file
from sentence_transformers.sentence_transformer import modules as st

from smg_grpc_servicer.sglang.embedding_modules import read_modules
from smg_grpc_servicer.sglang.pooling import Head
from tests.support.embedding_models import MODES, edit_json

WIDTH = 16
LENGTHS = (3000, 1, 7, 2, 300, 1)


def save(folder, *modules, safe_serialization=True):
    entries = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for number, module in enumerate(modules, 1):
        kind = type(module)
        path = f"{number}_{kind.__name__}"
        (folder / path).mkdir()
        module.save(str(folder / path), safe_serialization=safe_serialization)
        entries.append({"type": f"{kind.__module__}.{kind.__name__}", "path": path})
    (folder / "modules.json").write_text(json.dumps(entries))


def check(head, *modules, dtype=torch.float32):
    torch.manual_seed(0)
    # Far from zero, so that a sum in half precision would overflow or lose the short inputs.
    inputs = [(torch.randn(length, WIDTH) + 30).to(dtype) for length in LENGTHS]
    padding = torch.full((5, WIDTH), torch.nan, dtype=dtype)
    lengths = torch.tensor(LENGTHS, dtype=torch.int32)
    vectors = head(torch.cat([*inputs, padding]), lengths, sum(LENGTHS))
    alone = torch.nn.Sequential(*modules).eval()
    for vector, states in zip(vectors, inputs, strict=True):
        expected = alone({"token_embeddings": states[None].float()})["sentence_embedding"][0]
        torch.testing.assert_close(vector, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("modes", [*MODES, MODES, MODES[::-1]], ids=str)
def test_each_mode_in_each_precision(tmp_path, modes, dtype):
    save(tmp_path, pooling := st.Pooling(WIDTH, modes))
    check(Head(read_modules(tmp_path)), pooling, dtype=dtype)


def test_every_combination_of_the_old_switches(tmp_path):
    save(tmp_path, st.Pooling(WIDTH))
    names = ("lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens")
    switches = [f"pooling_mode_{name}" for name in (*names, "max_tokens", "cls_token")]
    for values in itertools.product((False, True), repeat=len(switches)):
        config = {"word_embedding_dimension": WIDTH, **dict(zip(switches, values, strict=True))}
        (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps(config))
        check(Head(read_modules(tmp_path)), st.Pooling.load(str(tmp_path), "1_Pooling"))


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_a_chain_of_every_step(tmp_path, safe_serialization):
    modules = (
        st.Pooling(WIDTH, ("cls", "mean")),
        st.Normalize(),
        st.Dense(2 * WIDTH, 24),
        st.Dropout(0.5),
        st.Dense(24, 24, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        st.LayerNorm(24),
        st.Dense(24, 12, activation_function=torch.nn.PReLU(), use_residual=True),
        st.Dense(12, 8, activation_function=None),
        st.Normalize(),
    )
    for weights in torch.nn.Sequential(*modules).parameters():
        torch.nn.init.normal_(weights, std=0.5)
    save(tmp_path, *modules, safe_serialization=safe_serialization)
    check(Head(read_modules(tmp_path)), *modules)
    check(Head(read_modules(tmp_path), normalizes=False), *modules[:-1])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "2_Dense has no model.safetensors or pytorch_model.bin"),
        (b"half a file", "2_Dense/model.safetensors: SafetensorError"),
        ({"linear.weight": torch.ones(4, WIDTH)}, "Missing key.*linear.bias"),
        ({"linear.weight": torch.ones(5, WIDTH), "linear.bias": torch.ones(4)}, "size mismatch"),
        ({"linear.weight": torch.ones(4, WIDTH), "linear.bias": torch.ones(4) / 0}, "not finite"),
    ],
)
def test_unfit_dense_weights(tmp_path, content, words):
    save(tmp_path, st.Pooling(WIDTH), st.Dense(WIDTH, 4))
    (file := tmp_path / "2_Dense" / "model.safetensors").unlink()
    if isinstance(content, bytes):
        file.write_bytes(content)
    elif content:
        save_file(content, file)
    with pytest.raises(ValueError, match=words):
        Head(read_modules(tmp_path))


@pytest.mark.parametrize("name", ["own.Tanh", "torch.nn.Module", "torch.nn.Threshold"])
def test_an_activation_that_cannot_be_made(tmp_path, name):
    save(tmp_path, st.Pooling(WIDTH), st.Dense(WIDTH, 4))
    edit_json(tmp_path / "2_Dense" / "config.json", activation_function=name)
    with pytest.raises(ValueError, match=f"the activation_function of 2_Dense, {name},"):
        Head(read_modules(tmp_path))
