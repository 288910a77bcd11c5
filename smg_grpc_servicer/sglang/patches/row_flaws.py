"""Finds the rows of logits that cannot be sampled from, without making the host wait.

A row can hold NaN, or have no token left once the constraint and the minimum length have masked
it. Sampling from it kills the scheduler, and a greedy choice gives token 0.
"""

import enum
from typing import Any

from smg_grpc_servicer.sglang.patches import slow_masks

# The name under which flaws travel: on SGLang's objects, and between pipeline stages.
FLAWS = "smg_flaws"


class Flaw(enum.IntEnum):
    FINE = 0
    NO_TOKEN_LEFT = 1
    NOT_FINITE = 2
    MASK_TOO_SLOW = 3


class Flaws:
    """One for each request of a batch, on their way to the host."""

    def __init__(self, on_device: Any) -> None:
        import torch

        self.on_device = on_device
        self._on_host = on_device.to("cpu", non_blocking=True)
        self._copied = torch.get_device_module(on_device.device).Event()
        self._copied.record()

    def read(self) -> list[int]:
        self._copied.synchronize()
        flaws: list[int] = self._on_host.tolist()
        return flaws


def flaws_of(result: Any) -> Flaws | None:
    on_logits = getattr(getattr(result, "logits_output", None), FLAWS, None)
    return on_logits or getattr(result, FLAWS, None)


def can_be_judged(logits: Any) -> bool:
    import torch

    return len(logits) > 0 and not (logits.is_cuda and torch.cuda.is_current_stream_capturing())


def defuse(logits: Any, grammars: list[Any] | None, sampler: Any, *, is_a_shard: bool) -> Any:
    """Makes the flawed rows harmless, and returns each row's flaw.

    Each grammar has an equal share of the rows. A shard is this rank's part of the vocabulary.
    """
    flaws = flaws_on(logits)
    if is_a_shard:
        flaws.masked_fill_(flaws == Flaw.NO_TOKEN_LEFT.value, Flaw.FINE.value)
    for position, grammar in enumerate(grammars or ()):
        if slow_masks.is_given_up(grammar):
            flaws.view(len(grammars or ()), -1)[position].fill_(Flaw.MASK_TOO_SLOW.value)
    # Each rank has timed its own masks, and seen its own shard.
    if grammars or is_a_shard:
        _agree_on(flaws, sampler)
    # A CPU can look first, and spare a second pass. A GPU's host would have to wait.
    if not logits.is_cpu or flaws.any():
        logits.masked_fill_(flaws.bool().unsqueeze(-1), 0)
    return flaws


def flaws_on(logits: Any) -> Any:
    import torch

    # NaN wins a maximum, so one pass over the logits finds both kinds of row.
    if not logits.is_cpu:
        return _flaws_of_maxima(logits.amax(dim=-1))
    # torch would wait for a thread on every core, which takes longer than the pass.
    return _flaws_of_maxima(torch.from_numpy(logits.float().numpy().max(axis=-1)))


def flaws_of_greedy_choices(logits: Any, tokens: Any) -> Any:
    """With no pass of our own. Only for a CPU: SGLang's CUDA kernel never chooses a NaN."""
    return _flaws_of_maxima(logits.gather(-1, tokens.long().unsqueeze(-1)).squeeze(-1))


def _flaws_of_maxima(best: Any) -> Any:
    not_finite, no_token_left = Flaw.NOT_FINITE.value, Flaw.NO_TOKEN_LEFT.value
    marked = best.nan_to_num(nan=not_finite, posinf=not_finite, neginf=no_token_left)
    # Finite rows cancel. On a GPU this launches half the kernels that `isfinite` and masks would.
    return (marked - best.nan_to_num(nan=0, posinf=0, neginf=0)).int()


def _agree_on(flaws: Any, sampler: Any) -> None:
    from torch import distributed

    for group in (sampler.tp_sync_group, getattr(sampler, "cp_sync_group", None)):
        if group is not None and distributed.get_world_size(group) > 1:
            distributed.all_reduce(flaws, distributed.ReduceOp.MAX, group)
