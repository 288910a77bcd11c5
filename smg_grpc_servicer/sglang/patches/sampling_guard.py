"""Fails the one request that a step cannot sample for, in place of the scheduler.

A row of logits can hold NaN, or have no token left once the constraint and the minimum length
have masked it. Sampling from it kills the scheduler, and a greedy choice gives token 0. So the
row is made harmless, and each row's flaw travels beside the sampled tokens, without making
the host wait for the device. When the step's result is processed, every rank reads the same
flaws and ends the same requests, so their batches stay equal.
"""

import enum
from typing import Any

from smg_grpc_servicer.ipc.work import PROBE_PREFIX, WARMUP_PREFIX
from smg_grpc_servicer.manager.trial import TRIAL_PREFIX
from smg_grpc_servicer.sglang.patches import slow_masks
from smg_grpc_servicer.sglang.patches.patching import replace, require, wrap
from smg_grpc_servicer.sglang.seam import Sglang
from smg_grpc_servicer.sglang.versions import is_middle_chunk

# The name under which flaws travel: on SGLang's objects, and between pipeline stages.
_FLAWS = "smg_flaws"


class _Flaw(enum.IntEnum):
    FINE = 0
    NO_TOKEN_LEFT = 1
    NOT_FINITE = 2
    MASK_TOO_SLOW = 3


class _Flaws:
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


def guard_sampling(sgl: Sglang, args: Any) -> None:
    slow_masks.bound_mask_time(sgl)
    _judge_rows(sgl)
    _relay_between_stages(sgl)
    require(sgl.Req, "update_finish_state")
    failures = _Failures(sgl, args)

    @wrap(sgl.Scheduler, "process_batch_result")
    def fail_first(process: Any, scheduler: Any, batch: Any, result: Any) -> Any:
        if flaws := _flaws_of(result):
            failures.apply(batch, flaws.read())
        return process(scheduler, batch, result)


def _judge_rows(sgl: Sglang) -> None:
    import torch

    @wrap(sgl.Sampler, "forward")
    def judge(
        sample: Any, sampler: Any, logits_output: Any, sampling_info: Any, *args: Any, **kwargs: Any
    ) -> Any:
        logits = logits_output.next_token_logits
        if len(logits) and not (logits.is_cuda and torch.cuda.is_current_stream_capturing()):
            flaws = _flaws_on(logits)
            if sampling_info.grammars:
                _add_slow_masks(flaws, sampling_info.grammars, sampler)
            # A CPU can look first, and spare a second pass. A GPU's host would have to wait.
            if not logits.is_cpu or flaws.any():
                logits.masked_fill_(flaws.bool().unsqueeze(-1), 0)
            setattr(logits_output, _FLAWS, _Flaws(flaws))
        return sample(sampler, logits_output, sampling_info, *args, **kwargs)


def _flaws_on(logits: Any) -> Any:
    import torch

    # NaN wins a maximum, so one pass over the logits finds both kinds of row.
    if logits.is_cpu:
        # torch would wait for a thread on every core, which takes longer than the pass.
        best = torch.from_numpy(logits.float().numpy().max(axis=-1))
    else:
        best = logits.amax(dim=-1)
    not_finite, no_token_left = _Flaw.NOT_FINITE.value, _Flaw.NO_TOKEN_LEFT.value
    marked = best.nan_to_num(nan=not_finite, posinf=not_finite, neginf=no_token_left)
    # Finite rows cancel. On a GPU this launches half the kernels that `isfinite` and masks would.
    return (marked - best.nan_to_num(nan=0, posinf=0, neginf=0)).int()


def _add_slow_masks(flaws: Any, grammars: list[Any], sampler: Any) -> None:
    from torch import distributed

    for row, grammar in enumerate(grammars):
        if slow_masks.is_given_up(grammar):
            flaws[row : row + 1].fill_(_Flaw.MASK_TOO_SLOW.value)
    # Each rank has timed its own masks.
    for group in (sampler.tp_sync_group, getattr(sampler, "cp_sync_group", None)):
        if group is not None and distributed.get_world_size(group) > 1:
            distributed.all_reduce(flaws, distributed.ReduceOp.MAX, group)


def _relay_between_stages(sgl: Sglang) -> None:
    """Only a pipeline's last stage samples."""

    @wrap(sgl.Scheduler, "_pp_prepare_tensor_dict")
    def send(prepare: Any, scheduler: Any, result: Any, batch: Any) -> Any:
        tensors = prepare(scheduler, result, batch)
        if flaws := _flaws_of(result):
            tensors[_FLAWS] = flaws.on_device
        return tensors

    @wrap(sgl.Scheduler, "_pp_prep_batch_result")
    def receive(prepare: Any, scheduler: Any, batch: Any, metadata: Any, outputs: Any) -> Any:
        result = prepare(scheduler, batch, metadata, outputs)
        if _FLAWS in outputs.tensors:
            setattr(result, _FLAWS, _Flaws(outputs.tensors[_FLAWS]))
        return result


def _flaws_of(result: Any) -> _Flaws | None:
    on_logits = getattr(getattr(result, "logits_output", None), _FLAWS, None)
    return on_logits or getattr(result, _FLAWS, None)


class _Failures:
    def __init__(self, sgl: Sglang, args: Any) -> None:
        self._abort = sgl.FINISH_ABORT
        # Random weights are for measuring speed, and often overflow.
        self._forgives_nan = args.load_format == "dummy"
        self._is_decode = args.disaggregation_mode == "decode"
        # On a decode server our own requests have no prefill, and read whatever the KV cache
        # holds. That can be a client's NaN, which later clients have shown not to be the model's.
        self._client_had_nan = self._cache_holds_nan = False

    def apply(self, batch: Any, flaws: list[int]) -> None:
        reqs = batch.reqs
        if self._client_had_nan and any(
            not flaw and not _is_ours(req) for req, flaw in zip(reqs, flaws, strict=False)
        ):
            self._client_had_nan, self._cache_holds_nan = False, True
        for req, flaw in zip(reqs, flaws, strict=False) if any(flaws) else ():
            is_sampled = not req.finished() and not is_middle_chunk(batch, req)
            if flaw and is_sampled and (reason := self._reason(req, flaw)):
                _finish_with(req, reason)

    def _reason(self, req: Any, flaw: int) -> Any:
        if flaw == _Flaw.MASK_TOO_SLOW:
            return self._abort(slow_masks.TOO_SLOW, 400, "constraint")
        if flaw == _Flaw.NO_TOKEN_LEFT and req.grammar is not None:
            message = "no token satisfies both the constraint and min_new_tokens, if that is set"
            return self._abort(message, 400, "constraint")
        is_excused = self._forgives_nan or (self._cache_holds_nan and _is_ours(req))
        if is_excused and not req.rid.startswith(TRIAL_PREFIX):
            return None
        if self._is_decode and not _is_ours(req):
            self._client_had_nan, self._cache_holds_nan = True, False
        brings_numbers = req.multimodal_inputs or req.lora_id or req.custom_logit_processor
        if brings_numbers and not _is_ours(req):
            return self._abort(
                "the request's images or adapter give logits that are not finite", 400
            )
        return self._abort("the model's logits are not finite", 500, "nan")


def _is_ours(req: Any) -> bool:
    return bool(req.rid.startswith((PROBE_PREFIX, WARMUP_PREFIX)))


def _finish_with(req: Any, reason: Any) -> None:
    replace(req, "to_finish", reason)

    # The grammar, which rejects the stand-in token, would put its own reason in place of ours.
    @wrap(req, "update_finish_state")
    def with_our_reason(update: Any, *args: Any, **kwargs: Any) -> Any:
        req.to_finish = None if req.finished() else reason
        req.skip_radix_cache_insert = True
        return update(*args, **kwargs)
