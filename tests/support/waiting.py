"""Waiting on conditions in other processes."""

import time

POLL = 0.02


def wait_until(condition, timeout=15.0, what=None):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {timeout} s: {what or condition}"
        time.sleep(POLL)
    return value


def holds_until(invariant, condition, timeout=30.0):
    """Check the invariant at every poll until the condition is true."""

    def checked():
        assert invariant()
        return condition()

    wait_until(checked, timeout)


def holds_for(invariant, seconds):
    deadline = time.monotonic() + seconds
    holds_until(invariant, lambda: time.monotonic() >= deadline, seconds + 10)
