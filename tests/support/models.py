"""The models that tests and benchmarks load: small public ones, and tiny random ones."""

import contextlib
import functools
import json
import shutil
import tempfile
from pathlib import Path

from scripts.fetch_model import fetch_model
from tests.support.server import ROOT

# What the server picks by itself on a machine with no accelerator.
CPU_FLAGS = (
    *("--device", "cpu", "--attention-backend", "torch_native", "--dtype", "float32"),
    *("--max-total-tokens", "8192", "--sleep-on-idle"),
)

# Large weights make the output depend on the whole prompt.
TINY_DECODER = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": 50256,
    "eos_token_id": 50256,
}

hub_model = functools.cache(fetch_model)


def distilgpt2():
    return hub_model("distilbert/distilgpt2")


def built_once(build):
    """Keep what `build(folder)` writes between runs, and return the folder."""

    @functools.wraps(build)
    def folder():
        path = ROOT / ".tools" / "models" / build.__name__
        if not path.exists():
            import torch

            path.parent.mkdir(parents=True, exist_ok=True)
            draft = Path(tempfile.mkdtemp(".draft", dir=path.parent))
            torch.manual_seed(0)
            build(draft)
            # A test that runs beside this one may have been quicker.
            with contextlib.suppress(OSError):
                draft.rename(path)
        return str(path)

    return folder


def copy_tokenizer(model, folder):
    for path in Path(model).iterdir():
        if path.name.startswith(("tokenizer", "vocab", "merges", "special_tokens")):
            shutil.copyfile(path, folder / path.name)


@built_once
def tiny_gpt2(folder):
    """One layer: fast enough on a CPU to load a front end."""
    from transformers import GPT2Config, GPT2LMHeadModel

    GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=64, n_head=2)).save_pretrained(folder)
    copy_tokenizer(distilgpt2(), folder)


@built_once
def lively_gpt2(folder):
    """Nearly as fast, and its output depends on the whole prompt."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=128, n_head=2, initializer_range=0.2)
    GPT2LMHeadModel(config).save_pretrained(folder)
    copy_tokenizer(distilgpt2(), folder)


@built_once
def tiny_bert(folder):
    """Likewise, with MiniLM's width and tokenizer."""
    from transformers import BertConfig, BertModel

    minilm = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    config = BertConfig.from_pretrained(minilm, num_hidden_layers=1, intermediate_size=64)
    BertModel(config).save_pretrained(folder)
    copy_tokenizer(minilm, folder)


@built_once
def tiny_llama(folder):
    """Even head counts, so that it shards. It comes with a LoRA adapter in `adapter/`."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=50304, max_position_embeddings=1024, **TINY_DECODER)
    LlamaForCausalLM(config).save_pretrained(folder)
    copy_tokenizer(distilgpt2(), folder)
    rank, width = 8, config.hidden_size
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight": torch.randn(
            shape
        )
        for layer in range(config.num_hidden_layers)
        for half, shape in (("A", (rank, width)), ("B", (width, rank)))
    }
    (folder / "adapter").mkdir()
    save_file(weights, folder / "adapter" / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    (folder / "adapter" / "adapter_config.json").write_text(json.dumps(settings))


@built_once
def guessable_llama(folder):
    """Its next token mostly follows from the last. Two drafts that guess so are beside it."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    def save(name, weight_of_the_context):
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.data *= weight_of_the_context
            layer.mlp.down_proj.weight.data *= weight_of_the_context
        model.save_pretrained(folder / name)
        copy_tokenizer(distilgpt2(), folder / name)

    config = LlamaConfig(vocab_size=50304, max_position_embeddings=256, **TINY_DECODER)
    model = LlamaForCausalLM(config)
    save("target", 0.001)
    save("standalone", 0)
    tensors = model.model.layers[0].state_dict(prefix="layers.0.")
    del tensors["layers.0.input_layernorm.weight"]
    width = config.hidden_size
    tensors |= {"fc.weight": torch.eye(width, 2 * width), "fc.bias": torch.zeros(width)}
    config.num_hidden_layers, config.architectures = 1, ["LlamaForCausalLMEagle"]
    config.save_pretrained(folder / "eagle")
    save_file(tensors, folder / "eagle" / "model.safetensors", {"format": "pt"})


@built_once
def tiny_qwen3(folder):
    """A family that SGLang can run under DP attention."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    config = Qwen3Config(vocab_size=50304, max_position_embeddings=2048, **TINY_DECODER)
    Qwen3ForCausalLM(config).save_pretrained(folder)
    copy_tokenizer(distilgpt2(), folder)


@built_once
def tiny_qwen_vl(folder):
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(distilgpt2())
    names = ("image_pad", "video_pad", "vision_start", "vision_end")
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in names]})
    image, video, start, end = (tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in names)
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [8, 12, 12]}
    text = {"vocab_size": 50304, "max_position_embeddings": 1024, "rope_parameters": rope}
    config = hf.Qwen2VLConfig(
        text_config={**TINY_DECODER, **text},
        vision_config={
            "depth": 1,
            "embed_dim": 128,
            "num_heads": 2,
            "hidden_size": 128,
            "in_chans": 3,
        },
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    hf.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    processor = hf.Qwen2VLProcessor(
        hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor()
    )
    processor.save_pretrained(folder)


@functools.cache
def reference_model(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32").eval()


def greedy_reference(model, prompt, count):
    import torch

    ids = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(prompt) :]


@functools.cache
def tokenizer_of(folder):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    return tokenizer


def encode(text):
    return tokenizer_of(distilgpt2()).encode(text).ids


def decode(ids):
    return tokenizer_of(distilgpt2()).decode(list(ids))


def retrained(model, folder):
    """A copy of the model with other weights."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(model, folder)
    path = Path(folder, "model.safetensors")
    weights = {name: each.flip(-1) for name, each in load_file(path).items()}
    path.unlink()
    save_file(weights, path, {"format": "pt"})
    return str(folder)
