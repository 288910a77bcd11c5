"""As many long prompts as one worker takes, through a restart."""

import pytest

from tests.contract.conftest import start  # noqa: F401
from tests.contract.test_long_restarts import hold_and_resend


@pytest.mark.timeout(1500)
def test_8191_prompts_of_99000_tokens_go_on(start):  # noqa: F811
    hold_and_resend(start("--hang-timeout", 1400, "--no-journal"), 8191)
