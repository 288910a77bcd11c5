"""The docs' links lead somewhere, and their tables and examples agree with the code."""

import argparse
import re

import pytest

from scripts.draw_engine_run import diagram
from smg_grpc_servicer.cli.serve_settings import parse_settings
from smg_grpc_servicer.flags import OWN_FLAGS, RELAY_FLAGS, SHARED_FLAGS
from tests.support.docs import example
from tests.support.server import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES += [ROOT / "benchmarks" / "README.md"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_flag_is_documented():
    text = (ROOT / "docs/configuration.md").read_text()
    assert [
        each.option for each in OWN_FLAGS + SHARED_FLAGS if f"`{each.option}`" not in text
    ] == []


def test_every_flag_of_the_relay_is_documented():
    text = (ROOT / "docs/relay.md").read_text()
    assert [each.option for each in RELAY_FLAGS if f"`{each.option}`" not in text] == []


def test_the_config_example(tmp_path):
    path = tmp_path / "server.yaml"
    path.write_text(example("docs/configuration.md", "stall-timeout:"))
    settings = parse_settings(argparse.ArgumentParser(), ["--config", str(path)], {})
    assert (settings.stall_timeout, settings.engine_restarts, settings.log_requests) == (
        20,
        5,
        True,
    )
    assert settings.warmup_prompt_lengths == [128, 2048]
    assert settings.engine_config == {
        "model-path": "distilbert/distilgpt2",
        "max-running-requests": "64",
    }


def test_the_state_diagram_is_that_of_the_table():
    assert example("docs/architecture.md", "stateDiagram") == diagram()
