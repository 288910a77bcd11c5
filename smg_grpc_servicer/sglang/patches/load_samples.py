"""Makes a scheduler's load samples tell whether it works.

SGLang publishes a sample every 15 decode steps, counts no step that takes over 2 s, and does not
say why a queue waits. With these patches a sample follows every step that ends a tick or more
after the last, and carries counts of our own. A paused loop goes on publishing.
"""

import time
from typing import Any

import msgspec

from smg_grpc_servicer.ipc.work import CALL_PREFIX, PROBE_PREFIX
from smg_grpc_servicer.sglang import versions
from smg_grpc_servicer.sglang.patches.patching import replace, require, wrap
from smg_grpc_servicer.sglang.seam import Sglang

# Named as in our Load. Samples are maps, so SGLang's own readers skip these.
ADDED_FIELDS: dict[str, Any] = {
    "steps": 0,
    "idle_steps": 0,
    "waits_on_storage": False,
    "is_paused": False,
}


_REST_WHILE_PAUSED = 0.001


def sample_class(sgl: Sglang) -> Any:
    fields = [(name, type(default), default) for name, default in ADDED_FIELDS.items()]
    return msgspec.defstruct("Sample", fields, bases=(sgl.LoadSnapshot,))


def leave_collecting_to_the_front_end(load_snapshot: Any) -> None:
    """For the request manager and the controller, which must agree on who collects.

    Across nodes, samples come over ZeroMQ. Under load-aware balancing the controller would own
    that socket, and read it only when it dispatches a request.
    """
    replace(load_snapshot, "_LOAD_AWARE_METHODS", frozenset())


def keep_added_fields(sgl: Sglang) -> None:
    """For the request manager. SGLang's collector decodes each sample before it files it."""
    replace(sgl.load_snapshot, "snapshot_decoder", msgspec.msgpack.Decoder(sample_class(sgl)))


def publish_evidence(sgl: Sglang, tick: float) -> None:
    added = dict(ADDED_FIELDS)
    sample = sample_class(sgl)

    @wrap(sgl.SchedulerLoadInquirer, "get_loads")
    def with_added_fields(get_loads: Any, inquirer: Any) -> Any:
        return sample(**msgspec.structs.asdict(get_loads(inquirer)), **added)

    publisher = _Publisher(sgl, tick)
    _count_steps(sgl, added, publisher)
    _watch_storage(sgl, added)
    _publish_on_input(sgl, added, publisher)


class _Publisher:
    def __init__(self, sgl: Sglang, tick: float) -> None:
        self._publish = require(sgl.Scheduler, "publish_load_snapshot")
        self._tick = tick
        self._published_at = 0.0

    def publish(self, scheduler: Any, *, however_soon: bool = False) -> None:
        now = time.monotonic()
        if however_soon or now - self._published_at >= self._tick:
            self._published_at = now
            self._publish(scheduler, force=True)


def _count_steps(sgl: Sglang, added: dict[str, Any], publisher: _Publisher) -> None:
    @wrap(sgl.Scheduler, "process_batch_result")
    def count(process: Any, scheduler: Any, batch: Any, result: Any) -> None:
        is_work = any(not req.rid.startswith(PROBE_PREFIX) for req in batch.reqs)
        process(scheduler, batch, result)
        if batch.forward_mode.is_idle():
            added["idle_steps"] += 1
        elif is_work:
            added["steps"] += 1
        publisher.publish(scheduler)


def _watch_storage(sgl: Sglang, added: dict[str, Any]) -> None:
    """SGLang's own count of prefetches leaves out HiCache's, and 0.5.x has none."""

    @wrap(sgl.Scheduler, "get_new_batch_prefill")
    def forget_the_last_pass(admit: Any, *args: Any, **kwargs: Any) -> Any:
        added["waits_on_storage"] = False
        return admit(*args, **kwargs)

    def note_a_wait(is_done: Any, *args: Any, **kwargs: Any) -> Any:
        done = is_done(*args, **kwargs)
        added["waits_on_storage"] |= not done
        return done

    @wrap(sgl.Scheduler, "run_event_loop")
    def watch_the_cache(run: Any, scheduler: Any) -> None:
        # The cache's class depends on the flags and on the model.
        cache, method = scheduler.tree_cache, "check_prefetch_progress"
        if require(scheduler, "enable_hicache_storage") or hasattr(cache, method):
            wrap(cache, method)(note_a_wait)
        run(scheduler)


def _publish_on_input(sgl: Sglang, added: dict[str, Any], publisher: _Publisher) -> None:
    """This sample starts a sleeping rank's clock when its work begins. It also tells a rank that
    is busy with our control call from one that never took the call up."""

    def is_call(message: Any) -> bool:
        return (getattr(message, "http_worker_ipc", None) or "").startswith(CALL_PREFIX)

    @wrap(sgl.Scheduler, "process_input_requests")
    def publish_first(process: Any, scheduler: Any, messages: list[Any]) -> Any:
        if not messages:
            if added["is_paused"]:
                publisher.publish(scheduler)
                # SGLang's paused loop would spin.
                time.sleep(_REST_WHILE_PAUSED)
            return process(scheduler, messages)
        publisher.publish(scheduler, however_soon=any(map(is_call, messages)))
        result = process(scheduler, messages)
        if added["is_paused"] != versions.is_paused(scheduler):
            added["is_paused"] = not added["is_paused"]
            publisher.publish(scheduler, however_soon=True)
        return result
