"""Families, flags and topologies of embedding models, against sentence-transformers."""

import os
import shlex
import shutil

import pytest
import transformers as hf
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    LayerNorm,
    Normalize,
    Pooling,
    Transformer,
)
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.compat.test_failed_starts import error_of
from tests.support.embedding_models import (
    MINILM,
    TEXTS,
    WIDTH,
    check_vectors,
    dense_decoder,
    edit_json,
    embed_at_once,
    reference,
    save_decoder,
    save_dense_decoder,
    save_embedder,
)
from tests.support.models import TINY_DECODER, distilgpt2, hub_model, tiny_bert
from tests.support.server import Server

ENCODER = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER |= {"vocab_size": 50368, "intermediate_size": 256, "initializer_range": 0.1}


def serving(tmp_path, model, *flags, also=()):
    """`also` are model files of SGLang that the other tests leave out."""
    disabled = set(os.environ["SGLANG_DISABLED_MODEL_ARCHS"].split(",")) - set(also)
    env = {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(sorted(disabled))}
    return Server(tmp_path, "--model-path", model, "--is-embedding", *flags, env=env)


def test_two_ranks_keep_an_updates_dense_weights_through_a_restart(tmp_path):
    flags = ("--tp-size", 2, "--engine-restarts", 1, "--standby", "off", "--open-admin", "on")
    with serving(tmp_path, dense_decoder(), *flags) as server:
        retrained = save_dense_decoder(tmp_path / "retrained")
        broken = shutil.copytree(retrained, tmp_path / "broken")
        (broken / "2_Dense" / "model.safetensors").write_bytes(b"half a file")
        server.wait_ready()
        status, reply = server.post("/update_weights_from_disk", model_path=str(broken))
        assert (status, "2_Dense/model.safetensors" in reply["message"]) == (400, True)
        check_vectors(server, dense_decoder())
        assert server.post("/update_weights_from_disk", model_path=retrained)[0] == 200
        server.kill(position=-1)
        check_vectors(server.wait_ready(), retrained)


def test_the_last_token_keeps_the_prefix_cache_and_chunks(tmp_path):
    model = save_decoder(tmp_path / "model", Pooling(WIDTH, "lasttoken"), Normalize())
    edit_json(tmp_path / "model" / "config_sentence_transformers.json", truncate_dim=32)
    with serving(tmp_path, model, "--chunked-prefill-size", 64) as server:
        for _ in range(2):
            check_vectors(server.wait_ready(), model)
        args = server.stub.GetServerInfo(pb.GetServerInfoRequest()).server_args
        assert (args["disable_radix_cache"], args["chunked_prefill_size"]) == (False, 64)


def test_a_decoder_that_attends_both_ways_in_half_precision(tmp_path):
    model = save_decoder(tmp_path / "model", Pooling(WIDTH), Normalize(), is_causal=False)
    with serving(tmp_path, model, "--dtype", "float16") as server:
        check_vectors(server.wait_ready(), model, tolerance=3e-3)


def test_embedding_gemma_gets_each_module_once(tmp_path):
    config = hf.Gemma3TextConfig(
        vocab_size=50304,
        head_dim=64,
        sliding_window=512,
        use_bidirectional_attention=True,
        **TINY_DECODER,
    )
    modules = (Pooling(WIDTH), Dense(WIDTH, WIDTH, activation_function=None))
    model = save_embedder(tmp_path / "model", config, *modules)
    # SGLang applies a dense layer by itself only under the old name.
    listing = tmp_path / "model" / "modules.json"
    listing.write_text(listing.read_text().replace("base.modules.dense.Dense", "models.Dense"))
    with serving(tmp_path, model, "--context-length", 257) as server:
        check_vectors(server.wait_ready(), model, [*TEXTS, "the " * 255], tolerance=1e-3)
    error, _ = error_of(tmp_path, "--model-path", model, "--context-length", 258)
    assert "torch_native attention lacks: use --attention-backend fa3, or --context" in error


def test_modernbert_past_its_local_window(tmp_path):
    config = hf.ModernBertConfig(**ENCODER, max_position_embeddings=512)
    model = save_embedder(tmp_path / "model", config, Pooling(WIDTH), Normalize())
    with serving(tmp_path, model, also=["modernbert"]) as server:
        check_vectors(server.wait_ready(), model, [*TEXTS, "the cat " * 255])


def test_roberta_up_to_its_last_position(tmp_path):
    config = hf.RobertaConfig(**ENCODER, max_position_embeddings=258)
    model = save_embedder(tmp_path / "model", config, Pooling(WIDTH), Normalize())
    with serving(tmp_path, model, also=["transformers"]) as server:
        assert server.wait_exit(200) == 1
        _, _, advice = server.log.splitlines()[-1].partition("wrong positions: serve it with ")
    with serving(tmp_path, model, *shlex.split(advice), also=["roberta"]) as server:
        check_vectors(server.wait_ready(), model, [*TEXTS, "the " * 254])
        assert server.stub.GetModelInfo(pb.GetModelInfoRequest()).max_req_input_len == 256


def test_a_decoder_on_sglangs_transformers_backend(tmp_path):
    config = hf.Qwen2Config(**ENCODER, num_key_value_heads=2, max_position_embeddings=512)
    modules = (Pooling(WIDTH, "weightedmean"), Normalize())
    model = save_embedder(tmp_path / "model", config, *modules, tokenizer=distilgpt2())
    with serving(tmp_path, model, also=["transformers"]) as server:
        check_vectors(server.wait_ready(), model)


def test_a_long_text_is_cut_where_the_model_declares(tmp_path):
    model = hub_model("intfloat/e5-small-v2")
    with serving(tmp_path, model, "--allow-auto-truncate") as server:
        check_vectors(server.wait_ready(), model, [*TEXTS, " ".join(TEXTS) * 9])


def test_a_cross_encoder_made_of_modules(tmp_path):
    scoring = Dense(384, 1, activation_function=None, module_output_name="scores")
    modules = [Transformer(tiny_bert()), Pooling(384, "cls"), LayerNorm(384), scoring]
    reranker = CrossEncoder(modules=modules, device="cpu")
    reranker.save(str(tmp_path / "model"), create_model_card=False)
    with serving(tmp_path, tmp_path / "model") as server:
        server.wait_ready()
        for pair in (TEXTS[:2], TEXTS[2:4]):
            expected = reranker.predict([pair], activation_fn=lambda logits: logits).tolist()
            response = server.stub.Embed(pb.EmbedRequest(texts=pair, is_cross_encoder=True))
            assert list(response.embedding) == pytest.approx(expected, abs=1e-4)


def test_a_model_without_modules_keeps_sglangs_pooling(tmp_path):
    with serving(tmp_path, tiny_bert()) as server:
        vectors = embed_at_once(server.wait_ready(), tiny_bert())
    states = reference(tiny_bert()).encode(list(TEXTS), output_value="token_embeddings")
    for vector, (first, *_) in zip(vectors, states, strict=True):
        assert vector == pytest.approx((first / first.norm()).tolist(), abs=1e-4)


def test_a_refusal_comes_before_any_scheduler_loads(tmp_path):
    model = shutil.copytree(hub_model(MINILM), tmp_path / "model")
    edit_json(model / "1_Pooling" / "config.json", include_prompt=False)
    error, log = error_of(tmp_path, "--model-path", model)
    assert error.startswith(f"error: cannot embed as {model} declares: include_prompt is false")
    assert "Load weight" not in log
    assert "Traceback" not in log
