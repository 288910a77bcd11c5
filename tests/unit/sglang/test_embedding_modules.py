"""What is read from modules.json, and what is refused. tests/full checks the vectors."""

import json
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models, normalizers

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.sglang.embedding_model import declared_modules, read_alike
from smg_grpc_servicer.sglang.embedding_modules import Dense, Normalize, Recipe, read_modules

POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"
TRANSFORMER, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
MEAN = {"embedding_dimension": 8, "pooling_mode": "mean"}
HALVING = {"in_features": 8, "out_features": 4}


def listing(*kinds, package="sentence_transformers.models"):
    return [
        {"type": f"{package}.{kind}", "path": f"{number}_{kind}" if number else ""}
        for number, kind in enumerate(kinds)
    ]


def write(folder, changes=()):
    kinds = ("Transformer", "Pooling", "Dense", "Normalize")
    files = {"modules.json": listing(*kinds), POOLING: MEAN, DENSE: HALVING} | dict(changes)
    for name, content in files.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def config_of(folder, architecture="BertModel", is_generation=False):
    return SimpleNamespace(
        model_path=str(folder),
        revision=None,
        is_generation=is_generation,
        hf_config=SimpleNamespace(architectures=[architecture]),
    )


def test_the_modules_in_their_order(tmp_path):
    modules = read_modules(write(tmp_path, {MODEL: {"truncate_dim": 2}}))
    assert modules.recipe == Recipe(("mean",), (Dense(8, 4), Normalize()), truncate_dim=2)
    assert modules.step_paths == ("2_Dense", "3_Normalize")


@pytest.mark.parametrize(
    ("settings", "modes"),
    [
        ({}, ("mean",)),
        ({"pooling_mode_mean_tokens": False}, ("mean",)),
        ({"pooling_mode_lasttoken": True, "pooling_mode_cls_token": True}, ("cls", "lasttoken")),
        ({"pooling_mode": ["lasttoken", "cls"]}, ("lasttoken", "cls")),
        ({"pooling_mode": "max", "pooling_mode_cls_token": True}, ("max",)),
        ({"pooling_mode": "lasttoken", "include_prompt": False}, ("lasttoken",)),
    ],
)
def test_old_and_new_spellings_of_pooling(tmp_path, settings, modes):
    files = {POOLING: {"word_embedding_dimension": 8, **settings}}
    files["modules.json"] = listing("Transformer", "Pooling", package="sentence_transformers.new")
    recipe = read_modules(write(tmp_path, files)).recipe
    assert recipe == Recipe(modes)
    assert recipe.needs_every_token == (modes != ("lasttoken",))


@pytest.mark.parametrize(
    ("transformer", "tokenizer", "limit"),
    [
        ({"max_seq_length": 256}, 512, 256),
        ({"max_seq_length": None}, 512, 512),
        ({"max_seq_length": 256, "tokenizer_args": {"model_max_length": 64}}, 512, 64),
        ({}, 10**30, None),
    ],
)
def test_the_longest_input(tmp_path, transformer, tokenizer, limit):
    files = {TRANSFORMER: transformer, "tokenizer_config.json": {"model_max_length": tokenizer}}
    assert read_modules(write(tmp_path, files)).max_tokens == limit


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"modules.json": "[{"}, "modules.json: .*truncated"),
        ({"modules.json": {}}, "modules.json: Expected `array`"),
        ({"modules.json": None}, "modules.json is missing"),
        ({"modules.json": []}, "has no module"),
        ({"modules.json": listing("Transformer", "Dense")}, "has Transformer, Dense. Supported"),
        ({"modules.json": listing("Transformer", "LogitScore")}, "LogitScore"),
        ({"modules.json": listing("Transformer", "Pooling", "Router")}, "Router"),
        ({"modules.json": listing("Transformer", "Pooling", package="own")}, "own.Transformer"),
        ({"modules.json": [{"type": "x", "path": "../y"}]}, "outside the model's folder"),
        ({"modules.json": listing("Dropout", "Transformer", "Pooling")}, "in 1_Transformer"),
        ({POOLING: None}, "1_Pooling/config.json is missing"),
        ({POOLING: MEAN | {"pooling_mode": "median"}}, "1_Pooling/config.json: .*median"),
        ({POOLING: MEAN | {"pooling_mode": []}}, "no pooling mode"),
        ({POOLING: MEAN | {"temperature": 2}}, "unknown field `temperature`"),
        ({POOLING: MEAN | {"include_prompt": False}}, "include_prompt is false"),
        ({POOLING: MEAN | {"pooling_mode": ["cls", "max"]}}, "takes 8 dimensions, and is given 16"),
        ({DENSE: None}, "2_Dense/config.json is missing"),
        ({DENSE: HALVING | {"module_input_name": "token_embeddings"}}, "reads token_embeddings"),
        ({MODEL: {"model_type": "SparseEncoder"}}, "a SparseEncoder"),
        ({MODEL: {"prompts": {"q": "query: "}, "default_prompt_name": "q"}}, '"query: " before'),
        ({TRANSFORMER: {"transformer_task": "fill-mask"}}, "fill-mask"),
        ({TRANSFORMER: {"modality_config": {"text": {"method": "encode"}}}}, "of encode"),
        ({TRANSFORMER: {"config_args": {"is_causal": False}}}, "overrides is_causal"),
        ({TRANSFORMER: {"do_lower_case": True}}, "the tokenizer keeps the case"),
    ],
)
def test_what_cannot_be_followed_stops_the_start(tmp_path, changes, words):
    with pytest.raises(FatalError, match=f"cannot embed as {tmp_path} declares: .*{words}"):
        declared_modules(config_of(write(tmp_path, changes)))


def test_lower_case_is_left_to_a_tokenizer_that_makes_it(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"a": 0}))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    files = {TRANSFORMER: {"do_lower_case": True}, "tokenizer.json": tokenizer.to_str()}
    assert read_modules(write(tmp_path, files)).recipe.modes == ("mean",)


def test_models_whose_output_stays_sglangs(tmp_path):
    assert declared_modules(config_of(tmp_path)) is None
    broken = write(tmp_path / "broken", {"modules.json": "[{"})
    assert declared_modules(config_of(broken, is_generation=True)) is None
    reranker = write(tmp_path / "reranker", {"modules.json": listing("Transformer")})
    assert declared_modules(config_of(reranker, "BertForSequenceClassification")) is None


def test_a_classifier_that_also_declares_pooling_is_refused(tmp_path):
    with pytest.raises(FatalError, match="declares a classifier"):
        declared_modules(config_of(write(tmp_path), "BertForSequenceClassification"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({POOLING: MEAN | {"pooling_mode": "cls"}}, "it declares cls pooling, .* declares mean"),
        ({DENSE: HALVING | {"bias": False}}, "bias=False.*bias=True"),
        ({"modules.json": listing("Transformer", "Pooling", "Dense")}, "running .* Normalize"),
        ({"modules.json": None, POOLING: None}, "it declares no modules"),
        ({TRANSFORMER: {"max_seq_length": 64}}, "max_seq_length is 64"),
    ],
)
def test_an_update_may_change_only_weights(tmp_path, changes, words):
    running, config = read_modules(write(tmp_path / "running")), config_of(tmp_path)
    assert read_alike(write(tmp_path / "same"), running, config).folder == tmp_path / "same"
    with pytest.raises(ValueError, match=words):
        read_alike(write(tmp_path / "other", changes), running, config)
