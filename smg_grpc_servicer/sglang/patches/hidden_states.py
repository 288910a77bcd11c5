"""Keeps the hidden states of every chunk of a prompt. SGLang keeps only the last chunk's."""

from typing import Any

from smg_grpc_servicer.sglang.patches.patching import wrap
from smg_grpc_servicer.sglang.seam import Sglang


def keep_every_chunks_states(sgl: Sglang) -> None:
    @wrap(sgl.SchedulerBatchResultProcessor, "_append_prefill_hidden_states")
    def also_of_middle_chunks(append: Any, processor: Any, *, req: Any, **options: Any) -> Any:
        if req.return_hidden_states is not True or req.finished() or req.is_retracted:
            return append(processor, req=req, **options)
        offset = append(processor, req=req, **options | {"store": True})
        # SGLang sends as many entries as there are new tokens, so the prompt has to be one.
        if getattr(req, "smg_has_more_chunks", False) and len(req.hidden_states) > 1:
            req.hidden_states[-2] += req.hidden_states[-1]
            del req.hidden_states[-1]
        req.smg_has_more_chunks = not options.get("store", True)
        return offset
