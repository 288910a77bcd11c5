import re

import pytest

from smg_grpc_servicer.patch_table import ESSENTIAL, OPTIONAL, parse_disabled
from tests.support.server import ROOT

PACKAGE = ROOT / "smg_grpc_servicer"
HELPERS = {"__init__", "patching", "row_flaws"}


def test_every_patch_is_in_the_table_and_in_the_docs():
    modules = {path.stem for path in (PACKAGE / "sglang" / "patches").glob("*.py")} - HELPERS
    assert modules == {*OPTIONAL, *ESSENTIAL}
    section = (ROOT / "docs/architecture.md").read_text().split("## Patches")[1].split("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == modules


def test_every_name_is_asked_for_where_patches_are_applied():
    source = "".join(path.read_text() for path in (PACKAGE / "sglang").rglob("*.py"))
    assert set(re.findall(r'(?:is_on|patches)\["(\w+)"\]', source)) == set(OPTIONAL)


@pytest.mark.parametrize(
    "text", ["aborts,lean_outputs", "lean-outputs, aborts,", " Aborts lean_outputs aborts"]
)
def test_names_as_people_type_them(text):
    assert parse_disabled(text) == ("aborts", "lean_outputs")


def test_all_and_none():
    assert (parse_disabled("all"), parse_disabled("")) == (tuple(OPTIONAL), ())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("abort", "knows no patch 'abort': try aborts"),
        ("all,load_samples", "cannot turn load_samples off: the health checks"),
        ("sampling_guard,speculation", "sampling_guard off alone: it is needed by slow_masks."),
    ],
)
def test_refusals_name_the_patch(text, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        parse_disabled(text)


@pytest.mark.parametrize("name", sorted({need for p in OPTIONAL.values() for need in p.needs}))
def test_what_a_refusal_proposes_is_accepted(name):
    with pytest.raises(ValueError, match=" Use ") as caught:
        parse_disabled(name)
    assert name in parse_disabled(str(caught.value).split(" Use ")[1])
