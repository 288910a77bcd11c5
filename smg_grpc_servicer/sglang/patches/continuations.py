"""Lets a request enter with the tokens that an earlier engine made for it.

It then looks like one that SGLang has retracted, whose prompt and output are computed again. The
output stays output, so the budget, stop strings and penalties see it. What a retraction would have
left in place is rebuilt: the grammar's state, the reasoning count, and what has been sent.

Tokens that a client brings to Resume may not fit the grammar, or may have ended the output already.
"""

import json
from array import array
from collections.abc import Callable
from typing import Any

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.sglang.patches.patching import replace, require, wrap
from smg_grpc_servicer.sglang.patches.slow_masks import accept_tokens, accept_within_allowance
from smg_grpc_servicer.sglang.seam import Sglang
from smg_grpc_servicer.sglang.versions import unsupported

_PER_TOKEN_LISTS = [
    f"output_{kind}_logprobs_{half}"
    for kind in ("token", "top", "token_ids")
    for half in ("val", "idx")
]


# The error type of a request whose earlier tokens had ended it. The message has its finish reason.
HAD_ENDED = "had ended"


def as_return_address(tokens: list[int], *, is_new: bool) -> str:
    """SGLang's message has no field for them. It passes this one on, and no client can set it."""
    return json.dumps([tokens, is_new])


def accept_continuations(sgl: Sglang, *, bounds_grammar_time: bool) -> None:
    accept = accept_within_allowance if bounds_grammar_time else accept_tokens
    require(sgl.Req, "reset_for_retract")
    require(sgl.SchedulerBatchResultProcessor, "_maybe_update_reasoning_tokens")

    @wrap(sgl.Req, "__init__")
    def with_earlier_tokens(init: Any, req: Any, *args: Any, **kwargs: Any) -> None:
        init(req, *args, **kwargs)
        req.smg_earlier_tokens, req.smg_is_new = None, False
        if (req.http_worker_ipc or "").startswith("["):
            req.smg_earlier_tokens, req.smg_is_new = json.loads(req.http_worker_ipc)
            req.http_worker_ipc = None

    # Or the first crash would be the first to find that SGLang's request has changed.
    @wrap(sgl.Scheduler, "__init__")
    def then_rehearse(init: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        init(scheduler, *args, **kwargs)
        scoring = {"return_logprob": True, "top_logprobs_num": 1, "token_ids_logprob": [0]}
        try:
            params = sgl.SamplingParams()
            params.normalize(None)
            req = sgl.Req("rehearsal", "", array("q", [0]), params, **scoring)
            require(req, "to_finish")
            _rebuild(sgl, scheduler, req, [0], accept)
        except (AttributeError, TypeError) as error:
            raise FatalError(unsupported(error)) from None

    # By now its grammar is compiled, and its images are in the prompt.
    @wrap(sgl.Scheduler, "_add_request_to_queue")
    def rebuilt(enqueue: Any, scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        if req.smg_earlier_tokens and not req.to_finish:
            tokens, req.smg_earlier_tokens = req.smg_earlier_tokens, []
            _rebuild(sgl, scheduler, req, tokens, accept)
        outcome = enqueue(scheduler, req, *args, **kwargs)
        req.smg_is_new = False
        return outcome

    # Those of a restart were admitted once, and all come back at the same moment.
    @wrap(sgl.Scheduler, "_abort_on_queued_limit")
    def unless_continued(abort: Any, scheduler: Any, req: Any) -> Any:
        return (req.smg_earlier_tokens is None or req.smg_is_new) and abort(scheduler, req)


def _rebuild(
    sgl: Sglang,
    scheduler: Any,
    req: Any,
    tokens: list[int],
    accept: Callable[[Any, list[int]], None],
) -> None:
    try:
        if req.grammar is not None:
            accept(req.grammar, tokens)
    except ValueError:
        message = "the engine restarted, and the constraint's state cannot be rebuilt"
        req.to_finish, req.grammar = sgl.FINISH_ABORT(message, 503, "unavailable"), None
        if req.smg_is_new:
            req.to_finish = sgl.FINISH_ABORT("the responses do not follow the constraint", 400)
        return
    req.output_ids.extend(tokens)
    req.update_finish_state(1)
    if req.finished():
        _report_its_end(sgl, req)
        return
    scheduler.batch_result_processor._maybe_update_reasoning_tokens(req, tokens)
    replace(req, "send_token_offset", len(tokens))
    replace(req, "send_output_token_logprobs_offset", len(tokens))
    # The prompt's logprobs left with the first token.
    replace(req, "logprob_start_len", -1)
    for name in _PER_TOKEN_LISTS if req.return_logprob else ():
        if (values := require(req.logprob, name)) is not None:
            values.extend([None] * len(tokens))
    req.reset_for_retract()


def _report_its_end(sgl: Sglang, req: Any) -> None:
    """By the way that SGLang has for a request which it turns down at the door."""
    reason = json.dumps(req.finished_reason.to_json())
    del req.output_ids[:]
    req.finished_reason = req.finished_len = req.grammar = None
    req.to_finish = sgl.FINISH_ABORT(reason, 400, HAD_ENDED)
