"""Our control calls as SGLang's messages, and its replies as our results."""

import logging
import os
import time
from typing import Any

from msgspec.structs import asdict

from smg_grpc_servicer.errors import cannot, encodable, invalid
from smg_grpc_servicer.ipc import calls
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.manager.trial import TRIAL_PREFIX
from smg_grpc_servicer.sglang import versions
from smg_grpc_servicer.sglang.patches.weight_updates import (
    DAMAGED,
    NOT_FINITE,
    ONLY_CHECK,
    UNTOUCHED,
)
from smg_grpc_servicer.sglang.seam import Sglang


def check(operation: calls.Control, facts: EngineFacts) -> None:
    """Refuses what SGLang would get wrong in this configuration."""
    has_stages, obstacle = facts.pipeline_stages > 1, ""
    match operation:
        case calls.Pause() | calls.UpdateWeights(keep_pause=True) if (
            has_stages and not versions.pauses_pipelines()
        ):
            obstacle = f"SGLang {facts.sglang_version} cannot pause a pipeline"
        case calls.Pause(mode="retract") if facts.disaggregation == "decode":
            obstacle = "a decode server cannot compute a retracted request again: use another mode"
        case calls.UpdateWeights() if has_stages and facts.nodes > 1:
            obstacle = "a pipeline's stages on other nodes cannot report whether they succeeded"
    if obstacle:
        raise cannot(obstacle)


def messages(sgl: Sglang, facts: EngineFacts, call_id: str, operation: calls.Control) -> list[Any]:
    """Each rank replies to the last of them."""
    made = [_message(sgl, facts, operation)]
    if isinstance(operation, calls.Pause | calls.Continue):
        # Those get no reply. This one changes nothing, and comes back behind the last tokens.
        made.append(sgl.ConfigureLoggingReq())
    # Replies echo it.
    made[-1].http_worker_ipc = call_id
    return made


def result_of(reply: Any) -> calls.Result:
    text = getattr(reply, "message", None) or getattr(reply, "error_message", None) or ""
    return calls.Result(
        getattr(reply, "success", True),
        encodable(text.removeprefix(DAMAGED).removeprefix(UNTOUCHED)),
        is_untouched=text.startswith(UNTOUCHED),
        is_damaged=text.startswith(DAMAGED),
        is_not_finite=text.startswith(DAMAGED + NOT_FINITE),
    )


def _message(sgl: Sglang, facts: EngineFacts, operation: calls.Control) -> Any:
    match operation:
        case calls.FlushCache():
            return sgl.FlushCacheReqInput(timeout_s=operation.timeout)
        case calls.StartProfile():
            return _start_profile(sgl, facts, operation)
        case calls.StopProfile():
            return sgl.ProfileReq(req_type=sgl.ProfileReqType.STOP_PROFILE)
        case calls.LoadAdapter():
            return sgl.LoadLoRAAdapterReqInput(**asdict(operation))
        case calls.UnloadAdapter():
            return sgl.UnloadLoRAAdapterReqInput(**asdict(operation))
        case calls.Pause():
            return sgl.PauseGenerationReqInput(mode=operation.mode)
        case calls.ContinueForTrial():
            return sgl.ContinueGenerationReqInput(**asdict(operation), http_worker_ipc=TRIAL_PREFIX)
        case calls.Continue():
            return sgl.ContinueGenerationReqInput(**asdict(operation))
        case calls.UpdateWeights() | calls.CheckWeights():
            load_format = operation.load_format or facts.server_args["load_format"]
            ours = {"load_format": load_format, "flush_cache": False}
            if isinstance(operation, calls.CheckWeights):
                ours["manifest"] = ONLY_CHECK
            return sgl.UpdateWeightFromDiskReqInput(**asdict(operation) | ours)
        case calls.SetLogLevel(log_level=str(level)):
            # SGLang's code in this process logs to the root logger.
            logging.getLogger().setLevel(level.upper())
            return sgl.ConfigureLoggingReq(log_level=level)
    raise NotImplementedError(type(operation).__name__)


def _start_profile(sgl: Sglang, facts: EngineFacts, start: calls.StartProfile) -> Any:
    if facts.device == "cpu" and set(start.activities or ()) - {"CPU"}:
        raise invalid("activities can only be CPU on this server")
    options = asdict(start)
    for name in ("with_stack", "record_shapes"):
        allowed = os.environ.get(f"SGLANG_PROFILE_{name.upper()}", "true")
        options[name] = options[name] is not False and allowed.lower() in ("1", "true")
    return sgl.ProfileReq(
        req_type=sgl.ProfileReqType.START_PROFILE, profile_id=str(time.time()), **options
    )
