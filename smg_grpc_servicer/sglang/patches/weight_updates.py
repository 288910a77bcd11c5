"""Checks a checkpoint before an update and the weights after it, in every process that holds some.

In SGLang only a rank's first process replies, so a failure on another tensor-parallel rank or
pipeline stage passes for success. An exception in the update would end the scheduler.
"""

import contextlib
import copy
import importlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import zmq

from smg_grpc_servicer.errors import one_line
from smg_grpc_servicer.sglang.patches.patching import replace, require, wrap
from smg_grpc_servicer.sglang.seam import Sglang

logger = logging.getLogger(__name__)

# Begins the message of a failure after which some weights may have changed.
DAMAGED = "damaged: "
# Follows that, if the load itself has worked.
NOT_FINITE = "NaN or infinity in "
# The `manifest` of an update that only asks whether its checkpoint fits.
ONLY_CHECK = {"smg_only_check": True}
# Begins the message of a failure that came before any weight was written.
UNTOUCHED = "untouched: "
_UNDONE = "Rolled back to original weights."

Outcome = tuple[bool, str]


def guard_updates(sgl: Sglang, args: Any, reply_address: str) -> None:
    models = _Models(
        sgl,
        is_decode=args.disaggregation_mode == "decode",
        drafts_are_apart=args.speculative_draft_model_path not in (None, args.model_path),
    )

    @wrap(sgl.SchedulerWeightUpdaterManager, "update_weights_from_disk")
    def together(update: Any, updater: Any, request: Any) -> Any:
        scheduler = require(updater, "scheduler")
        is_a_check = request.manifest == ONLY_CHECK
        if is_a_check:
            cause = models.misfit(updater.tp_worker.model_runner, request)
            outcomes = [(not cause, cause)]
        else:
            outcomes = [models.load(update, updater, request)]
        # Not the whole tensor-parallel group: under DP attention its ranks need not be in step.
        for group in (scheduler.attn_tp_cpu_group, scheduler.attn_cp_cpu_group):
            outcomes = _gather(outcomes, group)
        failures = [message for success, message in outcomes if not success]
        message = failures[0] if failures else ""
        is_uneven = 0 < len(failures) < len(outcomes) and not is_a_check
        if is_uneven or any(each.startswith(DAMAGED) for each in failures):
            message = DAMAGED + message.removeprefix(DAMAGED).removeprefix(UNTOUCHED)
        elif not all(each.startswith(UNTOUCHED) for each in failures):
            message = message.removeprefix(UNTOUCHED)
        reply = sgl.UpdateWeightFromDiskReqOutput(
            success=not failures, message=message, http_worker_ipc=request.http_worker_ipc
        )
        parallel = sgl.get_parallel()
        if parallel.pp_rank and not (parallel.attn_tp_rank or parallel.attn_cp_rank):
            socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
            with socket:
                socket.connect(reply_address)
                sgl.sock_send(socket, reply)
        return reply


class _Models:
    """A scheduler's model, and its draft models."""

    def __init__(self, sgl: Sglang, *, is_decode: bool, drafts_are_apart: bool) -> None:
        """A draft model is apart unless it came with the target's checkpoint, as for MTP."""
        self._drafts_are_apart = drafts_are_apart
        self._sgl = sgl
        self._is_decode = is_decode
        # The headers of what each last loaded. Its folder may since have been written over.
        self._served: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        # The parameters that were not finite before any update, as unused memory may be.
        self._excused: set[str] | None = None
        self._left_out: list[Any] = []
        self._has_written = False
        loader = sgl.DefaultModelLoader
        for name in (
            "load_weights_only",
            "restore_weights_before_loading",
            "resolve_model_weights",
        ):
            require(loader, name)
        load = require(loader, "load_weights_and_postprocess")
        replace(loader, "load_weights_and_postprocess", staticmethod(self._noting_headers(load)))
        restore = loader.restore_weights_before_loading

        def restore_and_note(model: Any, *args: Any, **kwargs: Any) -> None:
            self._has_written = True
            restore(model, *args, **kwargs)

        replace(loader, "restore_weights_before_loading", staticmethod(restore_and_note))

        @wrap(sgl.SchedulerWeightUpdaterManager, "_select_runners")
        def only_those_that_fit(select: Any, *args: Any, **kwargs: Any) -> Any:
            return [each for each in select(*args, **kwargs) if each[1] not in self._left_out]

    def misfit(self, runner: Any, request: Any) -> str:
        import torch

        from smg_grpc_servicer.sglang.checkpoint_fit import misfit

        loader = self._sgl.DefaultModelLoader

        def load(twin: Any, weights: Any) -> None:
            # For the CPU it moves nothing.
            loader.restore_weights_before_loading(twin, torch.device("cpu"))
            loader.load_weights_only(twin, weights, torch.device(runner.device))

        try:
            new = self._headers(runner, request.model_path, request.load_format)
        except Exception as error:  # noqa: BLE001
            return f"its tensors cannot be read: {one_line(error):.300}"
        config, served = runner.model_config, self._served.get(runner.model)
        first = Path(config.model_path)
        if not served and first.is_dir() and first.resolve() != Path(request.model_path).resolve():
            # Another loader made the weights, as for --load-format dummy. The folder may have some.
            with contextlib.suppress(Exception):
                served = self._headers(runner, config.model_path, "auto")
        scope = getattr(runner.weight_updater, "weight_scope", contextlib.nullcontext)
        try:
            with scope(), self._sgl.set_default_torch_dtype(config.dtype), _bare(runner.model):
                return misfit(runner.model, new, served, load)
        except Exception as error:
            logger.exception("could not check a checkpoint")
            return f"it could not be checked: {one_line(error)}"

    def _headers(self, runner: Any, folder: str, load_format: str) -> Any:
        """Of the files that SGLang would choose."""
        from smg_grpc_servicer.sglang.checkpoint_fit import read_headers

        config = copy.copy(runner.model_config)
        config.model_path = folder
        loader = self._sgl.DefaultModelLoader(self._sgl.LoadConfig(load_format=load_format))
        return read_headers(loader.resolve_model_weights(config, runner.model)[0].weight_files)

    def load(self, update: Any, updater: Any, request: Any) -> Outcome:
        self._has_written = False
        try:
            return self._load(update, updater, request)
        except Exception as error:
            logger.exception("the weight update failed")
            return False, (DAMAGED if self._has_written else UNTOUCHED) + one_line(error)
        finally:
            self._left_out = []

    def _load(self, update: Any, updater: Any, request: Any) -> Outcome:
        from smg_grpc_servicer.sglang.checkpoint_fit import LEAVES
        from smg_grpc_servicer.sglang.finite_weights import not_finite, scrub_cache

        target = updater.tp_worker.model_runner
        drafts = [runner for _, runner in updater._select_runners("draft")]
        # SGLang would load the target's folder into them. Old weights cost a draft only its speed.
        self._left_out = list(drafts) if self._drafts_are_apart else []
        for draft in () if self._drafts_are_apart else drafts:
            cause = self.misfit(draft, request)
            # Random weights are not worth keeping, and do not show what it shares with the target.
            if cause and (draft.model in self._served or not cause.startswith(LEAVES)):
                logger.warning("a draft model keeps its weights. Of the checkpoint, %s", cause)
                self._left_out.append(draft)
        if self._excused is None:
            self._excused = not_finite(target.model)
        self._has_written = False
        reply = update(updater, request)
        if not (reply.success or self._has_written):
            return False, UNTOUCHED + reply.message
        if not reply.success:
            # The target may have loaded before a draft failed.
            is_alone = len(self._left_out) == len(drafts)
            is_harmless = is_alone and _UNDONE in reply.message
            return False, ("" if is_harmless else DAMAGED) + reply.message
        if names := not_finite(target.model) - self._excused:
            return False, DAMAGED + NOT_FINITE + min(names)
        if self._is_decode:
            # A trial has no prefill here, and reads whatever the cache holds.
            scrub_cache(target.token_to_kv_pool)
        return True, reply.message

    def _noting_headers(self, load: Any) -> Callable[..., None]:
        def load_and_note(model: Any, weights: Any, *args: Any, **kwargs: Any) -> None:
            from smg_grpc_servicer.sglang.rehearsal import Header

            headers, self._has_written = {}, True

            def passing() -> Iterator[tuple[str, Any]]:
                for name, tensor in weights:
                    headers[name] = Header(tuple(tensor.shape), tensor.dtype)
                    yield name, tensor

            with _bare(model):
                load(model, passing(), *args, **kwargs)
            self._served[model] = headers

        return load_and_note


@contextlib.contextmanager
def _bare(model: Any) -> Iterator[None]:
    """Without LoRA's wrappers, behind which a loader would not find scales or experts."""
    wrapped = [
        (parent._modules, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if hasattr(child, "lora_backend") and hasattr(child, "base_layer")
    ]
    for children, name, wrapper in wrapped:
        children[name] = wrapper.base_layer
    try:
        yield
    finally:
        for children, name, wrapper in wrapped:
            children[name] = wrapper


def _gather(mine: list[Outcome], group: Any) -> list[Outcome]:
    distributed = importlib.import_module("torch.distributed")
    lists = [mine] * distributed.get_world_size(group)
    if len(lists) > 1:
        distributed.all_gather_object(lists, mine, group=group)
    return [outcome for each in lists for outcome in each]
