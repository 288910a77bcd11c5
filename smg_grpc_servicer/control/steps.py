"""The next step from an engine's actual state to the wanted one, and what its result means. No I/O.

The gate comes before every other step, so it closes first and opens last. No step waits in the
engine for requests to end: it is simply not due until they have, and other steps pass it.
"""

from collections.abc import Iterator

from msgspec.structs import asdict, replace

from smg_grpc_servicer.control.wanted import Actual, Order, Wanted, WantedAdapter, Weights
from smg_grpc_servicer.errors import quoted
from smg_grpc_servicer.health.engine_run import EngineRun, Event
from smg_grpc_servicer.ipc import calls
from smg_grpc_servicer.ipc.calls import Gate, LoadWeights, Result, Step
from smg_grpc_servicer.ipc.files import Files

Job = tuple[Step, Order | None]

_SCHEDULERS = "schedulers"
_CACHE_IN_USE = (
    "the cache is in use: pause with mode retract or abort, or let the requests finish. "
    "Nothing has changed"
)


def begin_next_step(run: EngineRun, wanted: Wanted, actual: Actual) -> Step | None:
    """Notes it as under way. Call it until there is none, and `end_step` with each one's result."""
    gate = gate_for(run, wanted, actual)
    jobs: Iterator[Job] = iter([(gate, None)])
    if actual.gate == gate and _lane(gate) not in actual.busy:
        jobs = _due(run, wanted, actual)
    for step, order in jobs:
        if _lane(step) not in actual.busy:
            actual.busy[_lane(step)] = (step, order)
            return step
    return None


def gate_for(run: EngineRun, wanted: Wanted, actual: Actual) -> Gate:
    assert wanted.weights is not None
    is_stepping = _SCHEDULERS in actual.busy or _for_the_schedulers(run, wanted, actual)
    adapters = {
        lora_id: (each.adapter, each.number)
        for lora_id, each in wanted.adapters.items()
        if actual.adapters.get(each.adapter.lora_name) == each.adapter.lora_path
    }
    gate = Gate(
        stops="new" if _updates(wanted) else "none",
        passes_warmups=not run.is_past_trials,
        obstacle=obstacle(wanted, actual),
        weights=wanted.weights.number,
        adapters=adapters,
        weights_ids=wanted.weights_ids(adapters),
    )
    return replace(gate, stops="all") if is_stepping or wanted.pause or actual.pause else gate


def obstacle(wanted: Wanted, actual: Actual) -> str:
    """Why the engine's weights must not be served."""
    weights = wanted.weights
    if actual.damage or weights is None or actual.files == weights.files:
        return actual.damage
    return (
        f"{quoted(weights.files.folder)} no longer has the weights that were served: "
        "put them back, or update the weights"
    )


def is_settled(run: EngineRun, wanted: Wanted, actual: Actual) -> bool:
    """Whether a request that is sent now meets what is wanted."""
    is_gated = actual.gate == gate_for(run, wanted, actual) and "gate" not in actual.busy
    return is_gated and actual.pause == wanted.pause and not wanted.aborts


def due_event(
    run: EngineRun,
    wanted: Wanted,
    actual: Actual,
    *,
    are_warm: bool,
    have_tried: bool,
    have_resumed: bool,
) -> Event | None:
    """What takes the run on, once no further step can begin. The last three are of the workers."""
    if run.state == "restoring" and actual.gate and not actual.busy:
        return "restored"
    if run.state == "warming" and are_warm:
        return "warmed"
    if run.state == "trials" and have_tried:
        return "tried"
    if run.state == "resuming" and have_resumed and is_settled(run, wanted, actual):
        return "resumed"
    return None


def end_step(wanted: Wanted, actual: Actual, step: Step, result: Result) -> None:
    _, order = actual.busy.pop(_lane(step))
    match step:
        case Gate():
            actual.gate = step
        case calls.AbortBegun():
            wanted.aborts, actual.held = False, 0
        case calls.Pause():
            actual.pause = step.mode
        case calls.Continue():
            actual.pause = ""
        case calls.SetLogLevel():
            actual.log_level = step.log_level
        case LoadWeights():
            _end_load(wanted, actual, step, order, result)
        case calls.LoadAdapter():
            _end_adapter_load(wanted, actual, step, order, result)
        case calls.UnloadAdapter() if result.is_early:
            actual.adapters_in_use = [*actual.adapters_in_use, step.lora_name]
        case calls.UnloadAdapter():
            del actual.adapters[step.lora_name]
            if order is not None:
                wanted.close(order, result)


def close_hopeless(wanted: Wanted, actual: Actual | None, now: float) -> None:
    """Ends the orders that no step will. `actual` is None while no engine is loaded."""
    under_way = [order for _, order in actual.busy.values()] if actual else []
    keeps_requests = actual and actual.held and not wanted.aborts
    for order in [each for each in wanted.orders if each not in under_way]:
        match order.operation:
            case calls.UpdateWeights() if now - order.given_at >= order.patience:
                running = actual.begun + actual.held if actual else 0
                waited = f"{running} requests still run" if running else "the engine is not free"
                message = f"{waited} after {order.patience:g} s. Nothing has changed"
                wanted.close(order, Result(False, message, "DEADLINE_EXCEEDED"))
            case calls.UpdateWeights() if (
                order.files and keeps_requests and _forbids(wanted, order)
            ):
                wanted.close(order, Result(False, _CACHE_IN_USE, "FAILED_PRECONDITION"))
            case calls.UnloadAdapter(name) if actual and name not in actual.adapters:
                wanted.close(order, Result())


def end_run(wanted: Wanted, actual: Actual, cause: str) -> None:
    for _, order in actual.busy.values():
        if order is not None and not isinstance(order.operation, calls.UnloadAdapter):
            message = f"the engine ended during this call, which is undone: {cause}"
            wanted.close(order, Result(False, message, "UNAVAILABLE"))


def _lane(step: Step) -> str:
    match step:
        case Gate():
            return "gate"
        case calls.SetLogLevel():
            return "logging"
        case calls.LoadAdapter() | calls.UnloadAdapter():
            return f"adapter {step.lora_name}"
    return _SCHEDULERS


def _due(run: EngineRun, wanted: Wanted, actual: Actual) -> Iterator[Job]:
    if job := _for_the_schedulers(run, wanted, actual):
        yield job
    level = wanted.logging.log_level if wanted.logging else None
    if level != actual.log_level:
        yield calls.SetLogLevel(level), None
    paths = {each.adapter.lora_name: each.adapter.lora_path for each in wanted.adapters.values()}
    unloads = {
        order.operation.lora_name: (order.operation, order)
        for order in wanted.orders
        if isinstance(order.operation, calls.UnloadAdapter)
    }
    leaving = [name for name, path in actual.adapters.items() if paths.get(name) != path]
    for name in leaving:
        if name not in actual.adapters_in_use:
            yield unloads.get(name) or (calls.UnloadAdapter(name), None)
    # A new engine first makes room.
    for each in wanted.adapters.values() if run.is_warm or not leaving else ():
        if each.adapter.lora_name not in actual.adapters:
            yield calls.LoadAdapter(**asdict(each.adapter)), None
    for order in wanted.orders if run.is_past_trials else ():
        load = order.operation
        if isinstance(load, calls.LoadAdapter) and load.lora_name not in actual.adapters:
            yield load, order


def _for_the_schedulers(run: EngineRun, wanted: Wanted, actual: Actual) -> Job | None:
    weights = wanted.weights
    assert weights is not None
    if wanted.aborts:
        return calls.AbortBegun(), None
    if actual.files != weights.files and not (actual.damage or actual.lacks_files):
        update = weights.update or calls.UpdateWeights(weights.files.folder)
        # Whatever waits at the gate is checked against the weights' number as it starts.
        again = replace(update, flush_cache=True)
        return LoadWeights(again, weights.files, is_restore=True, may_mix=True), None
    if not run.is_past_trials:
        return None
    if actual.pause != wanted.pause:
        return calls.Pause(wanted.pause) if wanted.pause else wanted.continuing, None
    for order in _updates(wanted)[:1]:
        assert isinstance(order.operation, calls.UpdateWeights)
        may_mix = bool(wanted.pause) and not _forbids(wanted, order)
        # In a pause nothing ends, so the engine is asked, and says whether requests are in the way.
        is_free = may_mix or not (actual.held or (actual.begun and not wanted.pause))
        if is_free and order.files is not None:
            return LoadWeights(order.operation, order.files, may_mix=may_mix), order
    return None


def _updates(wanted: Wanted) -> list[Order]:
    return [each for each in wanted.orders if isinstance(each.operation, calls.UpdateWeights)]


def _forbids(wanted: Wanted, order: Order) -> bool:
    """Whether the pause lets no request that has begun go on under this update."""
    flushes = isinstance(order.operation, calls.UpdateWeights) and order.operation.flush_cache
    return wanted.pause == "abort" or (wanted.pause == "in_place" and flushes)


def _end_load(
    wanted: Wanted, actual: Actual, step: LoadWeights, order: Order | None, result: Result
) -> None:
    old, update = wanted.weights, step.update
    assert old is not None
    if result.code == "DATA_LOSS":
        actual.damage = result.message
    elif result.files is not None:
        actual.files, actual.damage = result.files, ""
    if order is None:
        actual.lacks_files = result.code == "NOT_FOUND"
        if not (result.success or actual.lacks_files or actual.damage):
            actual.damage = f"cannot load {quoted(update.model_path)} again: {result.message}"
    elif result.is_early and not actual.pause:
        actual.begun = max(actual.begun, 1)
    elif result.is_early:
        wanted.close(order, Result(False, _CACHE_IN_USE, "FAILED_PRECONDITION"))
    else:
        if result.success:
            number = old.number if step.may_mix else wanted.new_number()
            version = update.weight_version or old.version
            wanted.weights = Weights(actual.files, number, version, update)
            actual.lacks_files = False
            if update.keep_pause and not wanted.pause:
                wanted.set_pause("retract")
        wanted.close(order, result)


def _end_adapter_load(
    wanted: Wanted, actual: Actual, step: calls.LoadAdapter, order: Order | None, result: Result
) -> None:
    adapter, files = step.adapter, result.files or Files()
    if result.success:
        actual.adapters[adapter.lora_name] = adapter.lora_path
    if order is not None:
        if result.success:
            wanted.adapters[adapter.lora_id] = WantedAdapter(adapter, files, wanted.new_number())
        wanted.close(order, result)
    elif result.success:
        wanted.note_adapter(adapter.lora_name, adapter.lora_path, files)
    else:
        wanted.adapters.pop(adapter.lora_id, None)
