"""Checks that name the field and its limit."""

from collections.abc import Sequence

from smg_grpc_servicer.errors import invalid


def check_range(field: str, value: float, low: float, high: float) -> None:
    # Written so that NaN fails.
    if not low <= value <= high:
        raise invalid(f"{field} must be from {low:.10g} to {high:.10g}, not {value:.10g}")


def check_size(field: str, size: int, limit: int, unit: str = "entries") -> None:
    if size > limit:
        raise invalid(f"{field} has {size} {unit}, and the limit is {limit}")


def checked_token_ids(field: str, ids: Sequence[int], vocab_size: int, most: int) -> list[int]:
    check_size(field, len(ids), most, "tokens")
    values = ids[:]
    if values and (largest := max(values)) >= vocab_size:
        raise invalid(f"{field} holds {largest}, and token ids must be below {vocab_size}")
    return values if isinstance(values, list) else list(values)
