"""Fails the one request that a step cannot sample for, in place of the scheduler.

A flawed row of logits is made harmless, and its flaw travels beside the sampled tokens. When the
step's result is processed, every rank reads the same flaws and ends the same requests, so their
batches stay equal.
"""

import functools
from typing import Any

from smg_grpc_servicer.ipc.work import PROBE_PREFIX, WARMUP_PREFIX
from smg_grpc_servicer.manager.trial import TRIAL_PREFIX
from smg_grpc_servicer.sglang.patches import slow_masks
from smg_grpc_servicer.sglang.patches.patching import replace, require, wrap
from smg_grpc_servicer.sglang.patches.row_flaws import (
    FLAWS,
    Flaw,
    Flaws,
    can_be_judged,
    defuse,
    flaws_of,
    flaws_of_greedy_choices,
)
from smg_grpc_servicer.sglang.seam import Sglang
from smg_grpc_servicer.sglang.versions import is_all_greedy, is_middle_chunk

_SENDS_EARLY = "emit_decode_output"


def guard_sampling(sgl: Sglang, args: Any) -> None:
    _judge_rows(sgl)
    _relay_between_stages(sgl)
    require(sgl.Req, "update_finish_state")
    failures = _Failures(sgl, args)

    @wrap(sgl.Scheduler, "process_batch_result")
    def fail_first(process: Any, scheduler: Any, batch: Any, result: Any) -> Any:
        if flaws := flaws_of(result):
            failures.apply(batch, flaws.read())
        return process(scheduler, batch, result)

    # Some schedulers send a speculative step's tokens ahead of the rest of its result.
    if args.speculative_algorithm and hasattr(sgl.SchedulerBatchResultProcessor, _SENDS_EARLY):

        @wrap(sgl.SchedulerBatchResultProcessor, _SENDS_EARLY)
        def fail_before_sending(send: Any, processor: Any, result: Any, batch: Any) -> Any:
            if flaws := flaws_of(result):
                failures.apply(batch, flaws.read())
            return send(processor, result, batch)


def _judge_rows(sgl: Sglang) -> None:
    @wrap(sgl.Sampler, "forward")
    def judge(
        sample: Any, sampler: Any, logits_output: Any, sampling_info: Any, *args: Any, **kwargs: Any
    ) -> Any:
        choose = functools.partial(sample, sampler, logits_output, sampling_info, *args, **kwargs)
        if not can_be_judged(logits := logits_output.next_token_logits):
            return choose()
        if logits.is_cpu and not sampling_info.grammars and is_all_greedy(sampling_info):
            tokens = choose()
            setattr(logits_output, FLAWS, Flaws(flaws_of_greedy_choices(logits, tokens)))
            return tokens
        flaws = defuse(logits, sampling_info.grammars, sampler, is_a_shard=False)
        setattr(logits_output, FLAWS, Flaws(flaws))
        return choose()


def _relay_between_stages(sgl: Sglang) -> None:
    """Only a pipeline's last stage samples."""

    @wrap(sgl.Scheduler, "_pp_prepare_tensor_dict")
    def send(prepare: Any, scheduler: Any, result: Any, batch: Any) -> Any:
        tensors = prepare(scheduler, result, batch)
        if flaws := flaws_of(result):
            tensors[FLAWS] = flaws.on_device
        return tensors

    @wrap(sgl.Scheduler, "_pp_prep_batch_result")
    def receive(prepare: Any, scheduler: Any, batch: Any, metadata: Any, outputs: Any) -> Any:
        result = prepare(scheduler, batch, metadata, outputs)
        if FLAWS in outputs.tensors:
            setattr(result, FLAWS, Flaws(outputs.tensors[FLAWS]))
        return result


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
        if flaw == Flaw.MASK_TOO_SLOW:
            return self._abort(slow_masks.TOO_SLOW, 400, "constraint")
        if flaw == Flaw.NO_TOKEN_LEFT and req.grammar is not None:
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
