"""The examples in the docs, so that tests run what readers copy."""

import re

from tests.support.server import ROOT


def example(page, words):
    """The one code block of the page that has these words."""
    blocks = re.findall(r"^```\w*\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    (block,) = (each for each in blocks if words in each)
    return block
