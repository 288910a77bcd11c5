"""Waiting on conditions in other processes."""

import time

from tests.support.fair_time import fair_time

POLL = 0.02
# Eager checks take half a core. Under a stall timeout of 1 s or more, no verdict is briefer.
POLL_OF_A_HOLD = 0.1
# A start needs the core that eager polls would take.
POLL_OF_A_START = 0.3


def wait_until(condition, timeout=15.0, what=None, slowest_poll=POLL):
    """Return the condition's first true value, within `timeout` on the clock of `fair_time`.

    Polls slow down to `slowest_poll`.
    """
    began = fair_time()
    while not (value := condition()):
        waited = fair_time() - began
        assert waited < timeout, f"not within {timeout} s: {what or condition}"
        time.sleep(min(max(POLL, waited / 25), slowest_poll, timeout - waited))
    return value


def holds_until(invariant, condition, timeout=30.0):
    """Check the invariant at every poll until the condition is true."""

    def checked():
        assert invariant()
        return condition()

    wait_until(checked, timeout, slowest_poll=POLL_OF_A_HOLD)


def holds_for(invariant, seconds):
    deadline = time.monotonic() + seconds
    holds_until(invariant, lambda: time.monotonic() >= deadline, seconds + 10)
