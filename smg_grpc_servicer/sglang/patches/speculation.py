"""Keeps the guards and the stops right where a step verifies a draft, and accepts several tokens.

That step has a row of logits for each drafted token, and does not pass through the sampler. Only
the rows on a request's accepted path count against it: the others are never sampled from.
"""

from types import SimpleNamespace
from typing import Any

from smg_grpc_servicer.sglang import versions
from smg_grpc_servicer.sglang.patches.patching import require, wrap
from smg_grpc_servicer.sglang.patches.row_flaws import FLAWS, Flaws, can_be_judged, defuse
from smg_grpc_servicer.sglang.seam import Sglang

_ROW_FLAWS = "smg_row_flaws"


def guard_speculation(sgl: Sglang) -> None:
    _stop_at_the_first_stop(sgl)
    samplers: list[Any] = []

    # The target's is made first.
    @wrap(sgl.Sampler, "__init__")
    def and_remember(init: Any, sampler: Any, *args: Any, **kwargs: Any) -> None:
        init(sampler, *args, **kwargs)
        samplers.append(sampler)

    def judge(logits: Any, logits_output: Any, batch: Any) -> None:
        if can_be_judged(logits):
            grammars = [req.grammar for req in batch.reqs] if batch.has_grammar else None
            layout = getattr(logits_output, "next_token_logits_layout", None)
            is_a_shard = layout is not None and layout.kind == "vocab"
            flaws = defuse(logits, grammars, samplers[0], is_a_shard=is_a_shard)
            setattr(logits_output, _ROW_FLAWS, flaws)

    if verify_step := versions.verify_step_class():
        _in_the_verify_step(verify_step, judge)
    else:
        for module in versions.modules_that_verify():
            _in_the_tree_sampler(module, judge)


def _in_the_verify_step(verify_step: type[Any], judge: Any) -> None:
    @wrap(verify_step, "adjust")
    def then_judge(adjust: Any, step: Any, logits_output: Any, **options: Any) -> Any:
        logits, sampling_info = adjust(step, logits_output, **options)
        judge(logits, logits_output, step.batch)
        return logits, sampling_info

    @wrap(verify_step, "commit")
    def then_pass_on(commit: Any, step: Any, accept: Any, *, logits_output: Any) -> Any:
        accept = commit(step, accept, logits_output=logits_output)
        if hasattr(logits_output, _ROW_FLAWS):
            _pass_on(logits_output, accept.accept_rows(), accept.accept_mask())
        return accept


def _in_the_tree_sampler(module: Any, judge: Any) -> None:
    """0.5.x edits the logits and samples in one function. Its last edit is the grammar's mask."""

    @wrap(module, "eagle_sample")
    def judged(
        sample: Any, drafts: Any, batch: Any, output: Any, mask: Any = None, **options: Any
    ) -> Any:
        def mask_and_judge(logits: Any) -> None:
            if mask is not None:
                mask.apply(logits)
            judge(logits, output, batch)

        accept = sample(drafts, batch, output, SimpleNamespace(apply=mask_and_judge), **options)
        if hasattr(output, _ROW_FLAWS):
            _pass_on(output, accept[2], accept[2] >= 0)
        return accept


def _pass_on(logits_output: Any, rows: Any, is_accepted: Any) -> None:
    """Both have a line for each request."""
    on_the_path = vars(logits_output).pop(_ROW_FLAWS)[rows] * is_accepted
    setattr(logits_output, FLAWS, Flaws(on_the_path.amax(dim=1)))


def _stop_at_the_first_stop(sgl: Sglang) -> None:
    """Within one step's tokens, SGLang takes the first stop string of the list, wherever it lies,
    before an earlier stop. An abort keeps them all, also those past a stop or the limit."""
    require(sgl.Req, "finished")

    @wrap(sgl.Req, "update_finish_state")
    def at_the_first(update: Any, req: Any, count: int = 1) -> None:
        if count <= 1 or req.finished():
            update(req, count)
            return
        abort, req.to_finish = req.to_finish, None
        update(req, count)
        if req.finished() and req.sampling_params.stop_strs:
            _one_token_at_a_time(update, req, count)
        req.finished_reason = abort or req.finished_reason


def _one_token_at_a_time(update: Any, req: Any, count: int) -> None:
    *earlier, last = req.output_ids[-count:]
    del req.output_ids[-count:]
    # The grammar has taken all of them already, and would end the request at the first.
    grammar, req.grammar, req.finished_reason, req.finished_len = req.grammar, None, None, None
    for token in earlier:
        req.output_ids.append(token)
        update(req, 1)
    req.grammar = grammar
    req.output_ids.append(last)
    update(req, 1)
