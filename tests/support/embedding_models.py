"""Tiny embedding models, saved by sentence-transformers, which is also their reference."""

import functools
import json
import tempfile
from pathlib import Path

import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.models import TINY_DECODER, built_once, copy_tokenizer, distilgpt2, hub_model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
WIDTH = TINY_DECODER["hidden_size"]
_STORY = "The lighthouse keeper counted the ships, and wrote each name into a small grey book. "
# Of mixed lengths. Several begin alike, for a prefix cache to find.
TEXTS = ("A cat sat.", _STORY * 9, "Stocks fell sharply today.", _STORY * 5 + "Then he slept.", "x")


def save_embedder(folder, config, *modules, tokenizer=None, **options):
    """A random backbone of that configuration, and the modules after it."""
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Transformer

    with tempfile.TemporaryDirectory() as backbone:
        transformers.AutoModel.from_config(config).save_pretrained(backbone)
        copy_tokenizer(tokenizer or hub_model(MINILM), Path(backbone))
        first = Transformer(backbone)
        first.tokenizer.pad_token = first.tokenizer.pad_token or first.tokenizer.eos_token
        model = SentenceTransformer(modules=[first, *modules], device="cpu", **options)
        model.save(str(folder), create_model_card=False)
    return str(folder)


def save_decoder(folder, *modules, **config):
    from transformers import Qwen3Config

    config = Qwen3Config(vocab_size=50304, max_position_embeddings=1024, **TINY_DECODER, **config)
    return save_embedder(folder, config, *modules, tokenizer=distilgpt2())


def save_dense_decoder(folder):
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling

    return save_decoder(folder, Pooling(WIDTH, MODES), Dense(WIDTH * len(MODES), 48))


@built_once
def dense_decoder(folder):
    """Every pooling mode at once, then a dense layer, and no normalizing."""
    save_dense_decoder(folder)


def edit_json(path, **changes):
    path = Path(path)
    changed = json.loads(path.read_text()) | changes
    # It may be a link into the hub's cache.
    path.unlink()
    path.write_text(json.dumps(changed))


@functools.cache
def reference(model):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(model, device="cpu", model_kwargs={"dtype": "float32"})


def embed_at_once(server, model, texts=TEXTS):
    tokenizer = reference(model).tokenizer
    inputs = [tokenizer(text, verbose=False)["input_ids"] for text in texts]
    requests = [pb.EmbedRequest(tokenized={"input_ids": ids}) for ids in inputs]
    calls = [server.stub.Embed.future(request, timeout=120) for request in requests]
    return [list(call.result().embedding) for call in calls]


def check_vectors(server, model, texts=TEXTS, tolerance=1e-4):
    expected = reference(model).encode(list(texts)).tolist()
    for vector, right in zip(embed_at_once(server, model, texts), expected, strict=True):
        assert vector == pytest.approx(right, abs=tolerance), f"{vector[:4]} is not {right[:4]}"
