"""Checkpoints that fit a running Llama and ones that do not, and checks of what a server does."""

import json
import math
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.steering import PROMPT, ranks_of

DOWN = "model.layers.1.mlp.down_proj.weight"
QKV = "model.layers.0.self_attn.qkv_proj.weight"


def checkpoint(model, folder, change=lambda tensors: tensors, **config):
    """Other weights for the model, after `change`. A field of None leaves the config."""
    folder.mkdir(exist_ok=True)
    fields = json.loads(Path(model, "config.json").read_text()) | config
    kept = {key: value for key, value in fields.items() if config.get(key, 0) is not None}
    (folder / "config.json").write_text(json.dumps(kept))
    tensors = {
        name: each.flip(-1) for name, each in load_file(f"{model}/model.safetensors").items()
    }
    path = folder / "model.safetensors"
    path.unlink(missing_ok=True)
    save_file({name: each.clone().contiguous() for name, each in change(tensors).items()}, path)
    return str(folder)


def renamed(pattern, replacement):
    return lambda tensors: {re.sub(pattern, replacement, name): tensors[name] for name in tensors}


def without(pattern):
    return lambda tensors: {name: tensors[name] for name in tensors if not re.search(pattern, name)}


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors[name])}


def adding(**extra):
    return lambda tensors: tensors | extra


def wider(tensor):
    return torch.cat([tensor, tensor], -1)


def narrower(tensor):
    return tensor[..., : tensor.shape[-1] // 2]


def fused(tensors):
    """As SGLang holds them."""
    for whole, parts in (("qkv", "qkv"), ("gate_up", ("gate", "up"))):
        first = f".{parts[0]}_proj."
        for name in [name for name in tensors if first in name]:
            pieces = [tensors.pop(name.replace(first, f".{part}_proj.")) for part in parts]
            tensors[name.replace(first, f".{whole}_proj.")] = torch.cat(pieces)
    return tensors


def with_nan(tensors):
    """In the embedding of a token that no trial has."""
    name = next(name for name in tensors if re.search("embed_tokens|word_embeddings", name))
    tensors[name][-7, 3] = math.nan
    return tensors


def overflowing(tensors):
    """Every weight is finite, and no output is."""
    is_a_norm = re.compile(r"norm\.weight$", re.IGNORECASE).search
    return tensors | {name: tensors[name].sign() * 3e38 for name in filter(is_a_norm, tensors)}


def resharded(folder, count, named):
    """Into `count` files, whose names say that there are `named`."""
    single = Path(folder, "model.safetensors")
    tensors = load_file(single)
    # So that there are enough to go round. A loader skips these.
    tensors |= {
        f"model.layers.{n}.self_attn.rotary_emb.inv_freq": torch.ones(4) for n in range(count)
    }
    files = {
        name: f"model-{number % count + 1:05}-of-{named:05}.safetensors"
        for number, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file(
            {name: tensors[name] for name in files if files[name] == file}, f"{folder}/{file}"
        )
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    single.unlink()
    return folder


# What differs from a good checkpoint of tiny_llama, and the words that name it.
UNFIT = {
    "base_layer": (renamed(r"(q_proj)\.weight", r"\1.base_layer.weight"), {}, "q_proj.base_layer"),
    "orig_mod": (renamed("^", "_orig_mod."), {}, "_orig_mod."),
    "missing_layer": (without(r"layers\.1\."), {}, 'leaves "model.layers.1.'),
    "missing_shard": (without(r"layers\.0\.self_attn\.k_proj"), {}, 'k_proj.weight" unloaded'),
    "wider": (changed(DOWN, wider), {}, 'down_proj.weight" is float32 [128, 512]'),
    "narrower": (changed(DOWN, narrower), {}, 'down_proj.weight" is float32 [128, 128]'),
    "tied": (without("lm_head"), {"tie_word_embeddings": True}, "its tie_word_embeddings is True"),
    "tied_in_silence": (without("lm_head"), {}, '"lm_head.weight" unloaded'),
    "rope_theta": (dict, {"rope_parameters": None, "rope_theta": 5e5}, "rope_theta is 500000"),
    "epsilon": (dict, {"rms_norm_eps": 0.1}, "its rms_norm_eps is 0.1"),
    "undeclared": (dict, {"rope_is_neox_style": False}, "its rope_is_neox_style is False"),
    "fp8": (changed(DOWN, lambda each: each.to(torch.float8_e4m3fn)), {}, "is float8_e4m3fn"),
    "fused_too_tall": (
        lambda tensors: changed(QKV, lambda each: each.repeat(2, 1))(fused(tensors)),
        {},
        "qkv_proj",
    ),
    "unmerged": (
        adding(**{DOWN.replace("weight", "lora_A.weight"): torch.ones(8, 256)}),
        {},
        "no place for",
    ),
    "bias": (adding(**{DOWN.replace("weight", "bias"): torch.ones(128)}), {}, "no place for"),
}


def state_of(server):
    tokens = [
        list(server.generate(PROMPT, 8, data_parallel_rank=rank).output_ids)
        for rank in ranks_of(server)
    ]
    version = server.stub.GetModelInfo(pb.GetModelInfoRequest()).weight_version
    return tokens, version, server.check("readiness")


def update(server, folder, version="new", **fields):
    """HTTP's status, and the message."""
    status, reply = server.post(
        "/update_weights_from_disk", model_path=folder, weight_version=version, **fields
    )
    assert reply["success"] == (status == 200)
    return status, reply["message"]


def check_refused(server, folder, words, state=state_of):
    before = state(server)
    status, message = update(server, folder, "refused")
    assert (status, words in message) == (400, True), message
    assert state(server) == before
    assert before[-1]
