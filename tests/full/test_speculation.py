"""The tests of speculative decoding, under other algorithms, with trees and on two ranks."""

import pytest

from tests.compat import test_speculation
from tests.compat.test_speculation import expected, server, speculating  # noqa: F401

globals().update(
    {name: each for name, each in vars(test_speculation).items() if name[:5] == "test_"}
)


CASES = {
    "NGRAM": ("NGRAM", 3, ()),
    "EAGLE": ("EAGLE", 2, ()),
    "EAGLE on two ranks": ("EAGLE", 1, ("--tp-size", 2)),
}


@pytest.fixture(scope="module", params=CASES)
def running(tmp_path_factory, request):
    algorithm, branches, flags = CASES[request.param]
    directory = tmp_path_factory.mktemp(algorithm)
    with speculating(directory, algorithm, *flags, branches=branches) as started:
        yield started
