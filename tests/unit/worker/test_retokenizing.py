import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.worker.validation import validate_embed
from tests.scripted.engine import scripted_facts

PAD, START, END, A, B = range(5)


def embedded(folder, text, ids=None, padding=6, truncation=6, side="right"):
    """The tokens that a scheduler gets, from a client that uses tokenizer.json as it is."""
    tokenizer = Tokenizer(models.WordLevel({"pad": PAD, "<": START, ">": END, "a": A, "b": B}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "< $A >", special_tokens=[("<", START), (">", END)]
    )
    if padding:
        tokenizer.enable_padding(length=padding, direction=side)
    if truncation:
        tokenizer.enable_truncation(truncation, direction=side)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenized = {"original_text": text, "input_ids": ids or tokenizer.encode(text).ids}
    facts = scripted_facts(is_generation=False, max_input_tokens=10, tokenizer_dir=str(folder))
    return validate_embed(pb.EmbedRequest(tokenized=tokenized), facts).input_ids


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("a b", {}, [A, B]),
        ("a b", {"side": "left"}, [A, B]),
        ("a b", {"truncation": None}, [A, B]),
        ("a b", {"padding": 64, "truncation": 64}, [A, B]),
        ("a " * 7, {}, [A] * 7),
        ("a " * 7, {"padding": None}, [A] * 7),
        ("b " + "a " * 9999, {}, [B] + [A] * 7),
        ("a " * 9999 + "b", {"side": "left"}, [A] * 7 + [B]),
        (("a" + " " * 100) * 99, {}, [A] * 8),
        ("", {}, []),
    ],
    ids=lambda value: str(value)[:20],
)
def test_saved_padding_and_cutting_are_undone(tmp_path, text, settings, expected):
    assert embedded(tmp_path, text, **settings) == [START, *expected, END]


@pytest.mark.parametrize("ids", [[START, B, END, PAD, PAD, PAD], [B] * 6, [A]])
def test_tokens_that_a_client_made_otherwise_stay(tmp_path, ids):
    assert embedded(tmp_path, "a", ids) == ids


def test_a_text_of_almost_only_spaces_is_not_read_to_its_end(tmp_path):
    with pytest.raises(RequestError, match="fewer than 10 tokens in 2560 characters"):
        embedded(tmp_path, " " * 9999 + "a")
