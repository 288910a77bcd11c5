"""Each admin call's RPC, route and command. All three are built from this table."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from smg_grpc_servicer.errors import Code, RequestError, invalid
from smg_grpc_servicer.ipc import calls
from smg_grpc_servicer.ipc.calls import AdminOperation, Result


def _plain_reply(success: bool, message: str) -> object:
    return {"success": success, "message": message}


def _as_sglang(words: str) -> Callable[[bool, str], object]:
    said = {"message": f"Generation {words} successfully.", "status": "ok"}
    return lambda success, message: said if success else _plain_reply(success, message)


def _as_text(success: bool, message: str) -> object:
    return f"{message}\n"


class Entry(NamedTuple):
    operation: type[AdminOperation]
    rpc: str
    route: str
    command: str
    summary: str
    # The route's JSON or text, from whether the call succeeded and its message. None is no body.
    reply: Callable[[bool, str], object] = _plain_reply
    # Fields of SGLang's body that change nothing here.
    ignored: tuple[str, ...] = ()
    route_defaults: Mapping[str, Any] = {}
    # For a call that the schedulers turn down.
    failure: Code = "FAILED_PRECONDITION"

    def message_of(self, result: Result) -> str:
        """Raises RequestError unless the call succeeded."""
        if not result.success:
            raise RequestError(self.failure, result.message)
        return result.message or "done"

    def parse(self, fields: Mapping[str, Any]) -> AdminOperation:
        """Raises RequestError. A null stands for a field that was left out."""
        given = {name: value for name, value in fields.items() if value is not None}
        known = self.operation.__struct_fields__
        if unknown := sorted(given.keys() - {*known, *self.ignored, "rid"}):
            takes = ", ".join(known) or "no fields"
            raise invalid(f"{self.rpc} takes {takes}, and not {unknown[0][:100]!r}")
        try:
            return msgspec.convert(given, self.operation)
        except msgspec.ValidationError as error:
            raise invalid(f"{self.rpc}: {str(error)[:500]}") from None


CATALOG = (
    Entry(calls.Cordon, "Cordon", "/cordon", "cordon", "take a server out of rotation"),
    Entry(calls.Uncordon, "Uncordon", "/uncordon", "uncordon", "put it back"),
    Entry(
        *(calls.Pause, "Pause", "/pause_generation", "pause", "stop generating"),
        reply=_as_sglang("paused"),
        ignored=("control_id",),
        route_defaults={"mode": "abort"},
    ),
    Entry(
        *(calls.Continue, "Continue", "/continue_generation", "continue", "go on after a pause"),
        reply=_as_sglang("continued"),
        ignored=("control_id",),
    ),
    Entry(
        *(calls.UpdateWeights, "UpdateWeightsFromDisk", "/update_weights_from_disk"),
        *("update-weights", "load new weights from a folder"),
        reply=lambda success, text: {"success": success, "message": text, "num_paused_requests": 0},
        ignored=("is_async", "torch_empty_cache", "token_step", "manifest"),
    ),
    Entry(
        *(calls.SetLogLevel, "SetLogLevel", "/configure_logging", "log-level"),
        "change what is logged",
        reply=lambda success, message: None if success else _plain_reply(success, message),
    ),
    Entry(
        *(calls.RestartEngine, "RestartEngine", "/restart_engine", "restart-engine"),
        "restart the engine in place",
    ),
    Entry(
        *(calls.LoadAdapter, "LoadAdapter", "/load_lora_adapter", "load-adapter"),
        "load a LoRA adapter",
    ),
    Entry(
        *(calls.UnloadAdapter, "UnloadAdapter", "/unload_lora_adapter", "unload-adapter"),
        "unload one, once its requests have ended",
    ),
    Entry(
        *(calls.StartProfile, "StartProfile", "/start_profile", "start-profile"),
        "begin to trace the schedulers",
        reply=_as_text,
        failure="INTERNAL",
    ),
    Entry(
        *(calls.StopProfile, "StopProfile", "/stop_profile", "stop-profile"),
        "end that, and write the traces",
        reply=_as_text,
        failure="INTERNAL",
    ),
)
BY_OPERATION = {entry.operation: entry for entry in CATALOG}
