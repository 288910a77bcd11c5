"""Whether a request runs, waits or is refused. No I/O here.

`admission` draws that from the engine run and the wanted state. A worker turns new requests away
by its `refusal`, and the request manager judges each attempt by its `gate`.
"""

from typing import Literal, NamedTuple

from smg_grpc_servicer.control import steps
from smg_grpc_servicer.control.wanted import Actual, Wanted
from smg_grpc_servicer.errors import RequestError, invalid
from smg_grpc_servicer.health.engine_run import EngineRun
from smg_grpc_servicer.health.lifecycle import Lifecycle
from smg_grpc_servicer.health.server import Judgement
from smg_grpc_servicer.health.verdicts import restarting
from smg_grpc_servicer.ipc.calls import Gate
from smg_grpc_servicer.ipc.work import Work
from smg_grpc_servicer.recovery.moving import blameless
from smg_grpc_servicer.recovery.policy import release_at
from smg_grpc_servicer.settings import Settings


class Admission(NamedTuple):
    # Why new requests are refused; empty while they are taken.
    refusal: str
    gate: Gate


def admission(
    lifecycle: Lifecycle,
    wanted: Wanted,
    actual: Actual | None,
    judgement: Judgement,
    settings: Settings,
    now: float,
) -> Admission:
    run, trouble = lifecycle.run, judgement.engine_trouble
    gate = steps.gate_for(run, wanted, actual) if actual else Gate()
    # A stalled rank may yet resume. Behind a hung one, retries would pile up without end.
    failing = [judgement.services[name] for name in ("liveness", "startup")]
    has_drained = lifecycle.phase == "draining" and now >= lifecycle.since + settings.drain_delay
    on_stall = settings.release_on_stall == "on"
    reasons = (
        *(verdict.reason for verdict in failing if not verdict.serving),
        "the server is draining" if has_drained else "",
        restarting(run.outage.cause) if run.outage and not settings.queues_while_recovering else "",
        trouble.description if trouble and release_at(trouble.state, on_stall=on_stall) else "",
        gate.obstacle if run.is_warm else "",
        wanted.cordon if now >= wanted.cordoned_at + settings.drain_delay else "",
    )
    return Admission(next(filter(None, reasons), ""), gate)


def set_aside(run: EngineRun, wanted: Wanted, actual: Actual | None) -> list[str]:
    """Why a live server is unready, though its ranks may be well."""
    pause = wanted.pause and f"generation is paused ({wanted.pause})"
    # Until then, the wanted weights may be on their way.
    obstacle = steps.obstacle(wanted, actual) if actual and run.is_warm else ""
    reasons = (obstacle, wanted.cordon, pause)
    return [each for each in reasons if each]


def refusal_to_resume(gate: Gate, attempt: Work) -> RequestError | None:
    if attempt.resumed_from is None:
        return None
    if attempt.lora_id and attempt.lora_id not in gate.adapters:
        return blameless("refused", "lora_id names no loaded adapter", "FAILED_PRECONDITION")
    if not (own := gate.weights_ids.get(attempt.lora_id or "")):
        return blameless("refused", "this replica's weights id is not known yet")
    if own != attempt.resumed_from:
        message = f"the responses are from other weights: the weights id here is {own}"
        return blameless("refused", message, "FAILED_PRECONDITION")
    return None


def at_the_gate(gate: Gate, attempt: Work) -> Literal["runs", "waits"] | RequestError:
    if attempt.is_warmup:
        return "runs" if gate.passes_warmups or gate.stops == "none" else "waits"
    if gate.obstacle:
        return blameless("refused", gate.obstacle)
    if refusal := refusal_to_resume(gate, attempt):
        return refusal
    if attempt.lora_id and attempt.lora_id not in gate.adapters:
        if attempt.is_retry:
            return RequestError("UNAVAILABLE", "the adapter did not come back after a restart")
        return invalid("lora_id names no loaded adapter")
    if attempt.made_by not in (None, gate.number_for(attempt.lora_id)):
        return RequestError("UNAVAILABLE", "the engine restarted with other weights")
    if attempt.is_replay and gate.passes_warmups:
        return "runs"
    return (
        "waits" if gate.stops == "all" or (gate.stops == "new" and not attempt.is_retry) else "runs"
    )
