"""What the request manager does for each call. It decides nothing: the supervisor sends steps."""

import asyncio
import time
from collections.abc import Callable

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc import calls
from smg_grpc_servicer.ipc.answering import as_result
from smg_grpc_servicer.ipc.calls import Operation, Result
from smg_grpc_servicer.ipc.reports import ControlEnded
from smg_grpc_servicer.logs.lines import set_level
from smg_grpc_servicer.manager.adapters import Adapters
from smg_grpc_servicer.manager.control import ControlCalls
from smg_grpc_servicer.manager.engine import Engine
from smg_grpc_servicer.manager.kv_history import KvHistory
from smg_grpc_servicer.manager.pausing import Pausing
from smg_grpc_servicer.manager.ranks import Ranks
from smg_grpc_servicer.manager.requests import RequestTable
from smg_grpc_servicer.manager.traces import make_trace_folder
from smg_grpc_servicer.manager.weight_loads import WeightLoads
from smg_grpc_servicer.settings import Settings


class Operations:
    def __init__(
        self,
        engine: Engine,
        ranks: Ranks,
        settings: Settings,
        set_gate: Callable[[calls.Gate], None],
        tell_supervisor: Callable[[ControlEnded], None],
    ) -> None:
        self._engine = engine
        self._stall_timeout = stall_timeout = settings.stall_timeout
        self._set_gate = set_gate
        self._tell_supervisor = tell_supervisor
        self.control = control = ControlCalls(engine, ranks)
        self._adapters = Adapters(engine.preloaded_adapters, control)
        self.table = table = RequestTable(
            engine, settings.max_paused_requests, self._adapters.engine_ids.__getitem__
        )
        self._pausing = Pausing(table, ranks, control, stall_timeout)
        self.weights = WeightLoads(engine, table, ranks, control, self._pausing, stall_timeout)
        # Above any number that an earlier process at this address has used.
        self.kv_history = KvHistory(first_number=time.time_ns())

    async def perform(self, operation: Operation) -> Result:
        match operation:
            case calls.Abort():
                ended = await self.table.abort_caller_id(operation.caller_id)
                return Result(message=f"aborted {ended} live samples")
            case calls.ListAdapters():
                return Result(adapters=[each for each, _ in self.table.gate.adapters.values()])
            case calls.SeekKvEvents():
                if not self._engine.publishes_kv_events:
                    raise RequestError("UNIMPLEMENTED", "KV events need --kv-events-config")
                return self.kv_history.subscribe(operation.last_sequence)
            case calls.ReadKvEvents():
                return await self.kv_history.read(operation.position)
            case calls.FlushCache():
                return await self._flush_and_tell(operation)
            case calls.StartProfile():
                return await self._start_profile(operation)
            case calls.StopProfile():
                return await self.control.run(operation, lambda: self.control.broadcast(operation))
            case calls.Check(calls.UpdateWeights() as update):
                return await self.control.run(update, lambda: self.weights.check(update))
            case calls.Check(pause):
                self._engine.check(pause)
                self._pausing.check()
                return Result()
            case calls.Survey():
                return Result(files=await self.weights.survey(operation.model_path))
        assert isinstance(operation, calls.Step)
        return await self._take_step(operation)

    async def _take_step(self, step: calls.Step) -> Result:
        """However long it takes: the supervisor has to learn what the engine holds."""
        when_free = self.control.when_free
        match step:
            case calls.Gate():
                self._set_gate(step)
                return Result()
            case calls.AbortBegun():
                return await self._pausing.abort_begun()
            case calls.Pause():
                return await when_free(step, lambda: self._pausing.pause(step))
            case calls.Continue():
                return await when_free(step, lambda: self._pausing.go_on(step))
            case calls.LoadWeights():
                return await when_free(step.update, lambda: self.weights.load(step))
            case calls.LoadAdapter():
                return await when_free(step, lambda: self._adapters.load(step))
            case calls.UnloadAdapter():
                if self.table.adapter_users[step.lora_name]:
                    return Result(success=False, is_early=True)
                return await when_free(step, lambda: self._adapters.unload(step))
            case calls.SetLogLevel():
                set_level(step.log_level or "info")
                return await when_free(step, lambda: self.control.broadcast(step))

    async def _start_profile(self, start: calls.StartProfile) -> Result:
        start.output_dir = await asyncio.to_thread(make_trace_folder, start.output_dir)
        result = await self.control.run(start, lambda: self.control.broadcast(start))
        if result.success:
            result.message = f"the traces will be in {start.output_dir}"
        return result

    async def _flush_and_tell(self, flush: calls.FlushCache) -> Result:
        began = time.monotonic()
        result = await as_result(flush, self.control.run(flush, lambda: self._flush(flush)))
        failure = "" if result.success else result.message
        self._tell_supervisor(ControlEnded("FlushCache", time.monotonic() - began, failure))
        return result

    async def _flush(self, flush: calls.FlushCache) -> Result:
        if self._pausing.told:
            # Nothing ends during a pause, and a flush that waits would count the retracted.
            flush = calls.FlushCache(0)
        elif not len(self.table):
            # Only a probe or an aborted request can be in the way, so wait those out.
            flush = calls.FlushCache(max(flush.timeout, self._stall_timeout))
        result = await self.control.broadcast(flush)
        if not result.success and not result.message:
            result.message = "the cache is in use: requests are in flight"
        return result
