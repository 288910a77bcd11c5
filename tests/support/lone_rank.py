"""Builds models as rank 0 of a group, and has good and bad checkpoints judged against each.

Usage: lone_rank.py FOLDER [SGLANG'S FLAGS]. It writes FOLDER/verdicts.json.
"""

import json
import math
import os
import re
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers

from smg_grpc_servicer.sglang.checkpoint_fit import misfit, read_headers
from smg_grpc_servicer.sglang.rehearsal import Header

SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 256,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "num_nextn_predict_layers": 1,
    "moe_layer_freq": 1,
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
QWEN_MOE = {
    "head_dim": 128,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FAMILIES = {
    "qwen2 tied": ("qwen2", {"tie_word_embeddings": True}),
    "gemma3": ("gemma3_text", {}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3 moe": ("qwen3_moe", QWEN_MOE),
    "deepseek": ("deepseek_v3", DEEPSEEK),
    "deepseek fp8": ("deepseek_v3", DEEPSEEK | {"quantization_config": FP8}),
    "qwen3 moe fp8": ("qwen3_moe", QWEN_MOE | {"quantization_config": FP8}),
}
ON_ANOTHER_RANK = re.compile(r"experts\.[23]\.")


def saved(folder, model_type, fields):
    """The headers of such a model, as transformers saves it."""
    fields = SIZES | fields
    quantization = fields.pop("quantization_config", None)
    config = transformers.AutoConfig.for_model(model_type, **fields)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    headers = read_headers([f"{folder}/model.safetensors"])
    if quantization:
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": FP8}))
        for name in [name for name in headers if re.search(r"proj(_with_mqa)?\.weight", name)]:
            shape = headers[name].shape
            headers[name] = Header(shape, torch.float8_e4m3fn)
            blocks = tuple(math.ceil(side / 128) for side in shape)
            headers[f"{name}_scale_inv"] = Header(blocks, torch.float32)
    return headers


def join_a_group(server_args):
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.runtime_context import SpawnRanks, publish
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # It would wait for the other ranks.
    os.environ["SGLANG_USE_MESSAGE_QUEUE_BROADCASTER"] = "0"
    parallel_state.set_custom_all_reduce(False)
    publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    initialize_moe_config()
    size, new_group = server_args.tp_size, torch.distributed.new_group
    torch.distributed.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    with mock.patch("torch.distributed.new_group", lambda ranks, **_: new_group(ranks)):
        parallel_state.init_distributed_environment(size, 0, "", 0, backend="fake")
        parallel_state.initialize_model_parallel()
    initialize_dp_attention(server_args)


def built(server_args, folder, device="cpu"):
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader.loader import DefaultModelLoader

    config = ModelConfig.from_server_args(server_args, model_path=str(folder))
    where = DeviceConfig("cpu")
    where.device = torch.device(device)
    return DefaultModelLoader(LoadConfig()).construct_model(
        model_config=config, device_config=where
    )


def load(twin, weights):
    from sglang.srt.model_loader.loader import DefaultModelLoader

    DefaultModelLoader.restore_weights_before_loading(twin, torch.device("cpu"))
    DefaultModelLoader.load_weights_only(twin, weights, torch.device("cpu"))


def stacked(headers, widen=1):
    """The experts in two tensors a layer, as transformers holds them."""
    result = {name: headers[name] for name in headers if ".experts." not in name}
    for name, (shape, dtype) in headers.items():
        if name.endswith(".experts.0.gate_proj.weight"):
            prefix, (inner, outer) = name.removesuffix("0.gate_proj.weight"), shape
            result[f"{prefix}gate_up_proj"] = Header((4, 2 * inner * widen, outer), dtype)
            result[f"{prefix}down_proj"] = Header((4, outer, inner * widen), dtype)
    return result


def judged(model, served, family, is_alone):
    def fingerprint():
        tensors = model.state_dict().values()
        return [(each.data_ptr(), each.flatten().view(torch.uint8).sum()) for each in tensors]

    before, vocabulary = fingerprint(), served["model.embed_tokens.weight"]
    good = {}
    # Gemma's loader raises on it.
    if family != "gemma3":
        good["rotary"] = served | {"model.layers.0.self_attn.rotary_emb.inv_freq": vocabulary}
    if "lm_head.weight" not in served:
        good["head twice"] = served | {"lm_head.weight": vocabulary}
    if "deepseek" in family:
        good["mtp"] = served | {"model.layers.2.eh_proj.weight": vocabulary}
    bad = {}
    if family == "deepseek":
        good["stacked"], bad["stacked wider"] = stacked(served), stacked(served, 2)
    for name, (shape, dtype) in served.items():
        if "layers.0." not in name and (is_alone or not ON_ANOTHER_RANK.search(name)):
            bad[f"no {name}"] = {each: served[each] for each in served if each != name}
            bad[f"wider {name}"] = served | {name: Header((*shape[:-1], 2 * shape[-1]), dtype)}
    found = {
        kind: {name: misfit(model, new, served, load) for name, new in cases.items()}
        for kind, cases in (("good", good), ("bad", bad))
    }
    found["good"]["with nothing to compare"] = misfit(model, served, None, load)
    return found | {"is_untouched": fingerprint() == before}


def main(folder, *flags):
    from sglang.srt.server_args import prepare_server_args

    root = Path(folder)
    served = {family: saved(root / family, *FAMILIES[family]) for family in FAMILIES}
    flags += ("--model-path", str(root / "qwen3 moe"), "--device", "cpu")
    server_args = prepare_server_args([*flags, "--attention-backend", "torch_native"])
    join_a_group(server_args)
    verdicts = {
        family: judged(built(server_args, root / family), headers, family, server_args.tp_size == 1)
        for family, headers in served.items()
    }
    (root / "verdicts.json").write_text(json.dumps(verdicts, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
