"""The models that tests and benchmarks load: small public ones, and tiny random ones."""

import functools
import shutil
from pathlib import Path

from scripts.fetch_model import fetch_model
from tests.support.server import ROOT

# What the server picks by itself on a machine with no accelerator.
CPU_FLAGS = (
    *("--device", "cpu", "--attention-backend", "torch_native", "--dtype", "float32"),
    *("--disable-overlap-schedule", "--max-total-tokens", "8192", "--sleep-on-idle"),
)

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

            draft = path.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            torch.manual_seed(0)
            build(draft)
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
