"""The tests of speculative decoding, under the other algorithms, and with trees of drafts."""

import pytest

from tests.compat import test_speculation
from tests.compat.test_speculation import expected, server, speculating  # noqa: F401

globals().update(
    {name: each for name, each in vars(test_speculation).items() if name[:5] == "test_"}
)


@pytest.fixture(scope="module", params=[("NGRAM", 3), ("EAGLE", 2)], ids=lambda each: each[0])
def running(tmp_path_factory, request):
    algorithm, branches = request.param
    with speculating(tmp_path_factory.mktemp(algorithm), algorithm, branches=branches) as started:
        yield started
