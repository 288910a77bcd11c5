"""What a request's caller got. No I/O here."""

from typing import Literal, get_args

# cancelled and abandoned: its caller left, while it was being served or while it was not.
# refused: turned away for want of room or of an engine. aborted: an operator ended it.
Outcome = Literal["ok", "invalid", "cancelled", "abandoned", "refused", "aborted", "failed"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
HARMS: frozenset[Outcome] = frozenset(("abandoned", "refused", "aborted", "failed"))

_OF_STATUS: dict[str, Outcome] = {
    "INVALID_ARGUMENT": "invalid",
    "FAILED_PRECONDITION": "invalid",
    "UNIMPLEMENTED": "invalid",
    "UNAUTHENTICATED": "invalid",
    "PERMISSION_DENIED": "invalid",
    "RESOURCE_EXHAUSTED": "refused",
    "CANCELLED": "cancelled",
    "DEADLINE_EXCEEDED": "cancelled",
}
# A step of a rank that is well, beside one that is stuck.
_ONE_STEP = 0.25
# The router notices in mid-stream that its client has gone only when it has a token to send.
_ABORT_FOLLOWS_WITHIN = 1.0 + _ONE_STEP * 2


def outcome_of(status: str) -> Outcome:
    """For a status other than OK, where nothing else is known of the request."""
    return _OF_STATUS.get(status, "failed")


class Patience:
    """Tells a caller who gave up on us from one who had changed their mind."""

    def __init__(self, stall_timeout: float) -> None:
        self._stall_timeout = stall_timeout
        # No normal step takes this long.
        self.long_gap = stall_timeout / 2

    def was_owed(
        self, quiet: float, since_a_long_gap: float, *, is_stuck: bool, hears_each_step: bool
    ) -> bool:
        """`quiet` is the time since the request's arrival or its last token. `is_stuck` is the
        engine's state: paused, restarting, or without progress for a long gap."""
        if since_a_long_gap <= _ABORT_FOLLOWS_WITHIN:
            return True
        if is_stuck:
            return quiet >= _ONE_STEP
        return hears_each_step and quiet >= self._stall_timeout
