"""Joins the workers' sockets to the engine, and passes what the engine does on as evidence."""

import asyncio
import logging
import os
import time
from collections.abc import Callable

from smg_grpc_servicer.errors import RequestError, cannot, invalid, quoted
from smg_grpc_servicer.health.gaps import GapDetector
from smg_grpc_servicer.ipc import calls
from smg_grpc_servicer.ipc.answering import Answerer
from smg_grpc_servicer.ipc.calls import Call, Identify, Operation, Result, ToManager
from smg_grpc_servicer.ipc.link import Link
from smg_grpc_servicer.ipc.reports import Carryover, ControlEnded, EngineReport
from smg_grpc_servicer.ipc.work import Cancel, Detail, Embed, Generate
from smg_grpc_servicer.logs import dropped_log_lines, set_level
from smg_grpc_servicer.manager.adapters import Adapters
from smg_grpc_servicer.manager.control import ControlCalls
from smg_grpc_servicer.manager.engine import PROBE_PREFIX, Engine, EngineRow
from smg_grpc_servicer.manager.kv_history import KvHistory
from smg_grpc_servicer.manager.ranks import Ranks
from smg_grpc_servicer.manager.requests import Client, RequestTable
from smg_grpc_servicer.manager.steering import Steering
from smg_grpc_servicer.manager.traces import make_trace_folder
from smg_grpc_servicer.recovery.stamps import stamp_of
from smg_grpc_servicer.settings import Settings

logger = logging.getLogger(__name__)


class RequestManager:
    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        tell_supervisor: Callable[[Carryover | ControlEnded], None] = lambda message: None,
    ) -> None:
        self._tell_supervisor = tell_supervisor
        self._carryover = Carryover()
        # The ids of adapters whose files the last engine saw otherwise, and None for the model.
        self._changed_weights: set[str | None] = set()
        self._engine = engine
        self._settings = settings
        # A follower node has schedulers, but hears nothing from them.
        rank_count = 0 if settings.is_follower else engine.facts.dp_size
        self._ranks = Ranks(engine, rank_count, settings.stall_timeout, time.monotonic())
        self._gaps = GapDetector(settings.tick, settings.stall_timeout, time.monotonic())
        self._table = RequestTable(engine, settings.max_paused_requests)
        self._control = ControlCalls(engine, self._ranks, settings.control_timeout)
        self._adapters = Adapters(
            engine.preloaded_adapters, self._control, self._table, engine.facts.max_adapters
        )
        self._steering = Steering(
            engine, self._table, self._ranks, self._control, settings.stall_timeout
        )
        # Above any number that an earlier process at this address has used.
        self._kv_history = KvHistory(first_number=time.time_ns())
        self._clients: dict[Link, Client] = {}
        self._answerer = Answerer(self._perform)
        self._pausing_again: asyncio.Task[Result] | None = None

    async def restore(self, carryover: Carryover) -> None:
        await self._steering.restore(carryover.steered)
        if carryover.adapters is not None:
            await self._adapters.restore(carryover.adapters)
        # Only now, or a crash in the middle would forget the adapters that were yet to come.
        self._adapters.on_change = self._steering.on_change = self._remember
        self._remember()
        for lora_id, path in self._weight_paths().items():
            if carryover.stamps.get(path) not in (None, self._carryover.stamps[path]):
                logger.warning("%s has changed on disk since it was last loaded", quoted(path))
                self._changed_weights.add(lora_id)

    def on_warmed(self) -> None:
        self._engine.freeze_heaps()
        pausing = self._control.when_free(calls.Pause(), self._steering.pause_again)
        self._pausing_again = asyncio.create_task(pausing)

    def accept(self) -> Link:
        link = Link(ToManager, self._on_message, self._on_close)
        self._clients[link] = Client(link)
        return link

    def step(self) -> EngineReport:
        now = time.monotonic()
        if gap := self._gaps.tick(now):
            for tracker in self._ranks.trackers:
                tracker.was_not_watched(gap, now)
        self._ranks.step(now)
        evidence = [tracker.evidence for tracker in self._ranks.trackers]
        table, dropped = self._table, dropped_log_lines()
        return EngineReport(now, evidence, len(table), dropped, os.getpgrp(), table.gate.is_closed)

    def on_rows(self, dp_rank: int | None, rows: list[EngineRow]) -> None:
        unowned = self._table.deliver(rows, 0 if len(self._ranks.trackers) == 1 else dp_rank)
        now = time.monotonic()
        if tracker := self._ranks.tracker(dp_rank):
            if any(_is_work(*row) for row in rows):
                tracker.saw_work(now)
            else:
                tracker.saw_signal(now)
                if any(_is_nan(rid, detail) for rid, _, detail in rows):
                    tracker.saw_nan(now, in_probe=False)
        for rid, finish in unowned:
            if rid.startswith(PROBE_PREFIX):
                self._ranks.on_probe_finished(rid, finish, now)
            else:
                self._steering.trial.on_finished(rid, finish)

    def on_health_signal(self, rid: str | None, echo: str | None) -> None:
        self._ranks.on_health_signal(rid, echo, time.monotonic())

    def on_control_reply(self, call_id: str | None, result: Result) -> None:
        self._control.on_reply(call_id, result)

    def on_kv_events(self, dp_rank: int, sequence: int, payload: bytes) -> None:
        self._kv_history.append(dp_rank, sequence, payload)

    def _on_message(self, link: Link, message: Generate | Embed | Cancel | Call | Identify) -> None:
        client = self._clients[link]
        match message:
            case Generate() | Embed():
                self._submit(client, message)
            case Cancel():
                self._table.cancel(client, message.keys)
            case Identify():
                client.segment_prefix, client.serial = message.segment_prefix, message.serial
            case Call():
                self._answerer.on_call(link, message)

    def _submit(self, client: Client, work: Generate | Embed) -> None:
        progress = work.progress if isinstance(work, Generate) else None
        if (damage := self._steering.state.damage) and not work.is_warmup:
            self._table.refuse(client, work, RequestError("UNAVAILABLE", damage))
        elif work.lora_id and work.lora_id not in self._adapters:
            error = invalid("lora_id names no loaded adapter")
            if progress:
                error = RequestError("UNAVAILABLE", "the adapter did not come back after a restart")
            self._table.refuse(client, work, error)
        elif progress and any(progress) and self._changed_weights & {None, work.lora_id}:
            error = RequestError("UNAVAILABLE", "the engine restarted with other weights")
            self._table.refuse(client, work, error)
        else:
            work.lora_id = work.lora_id and self._adapters.engine_id(work.lora_id)
            self._table.submit(client, work)

    def _weight_paths(self) -> dict[str | None, str]:
        paths: dict[str | None, str] = {None: self._steering.model_path}
        paths.update((each.lora_id, each.lora_path) for each in self._adapters.listing().adapters)
        return paths

    def _remember(self) -> None:
        stamps = self._carryover.stamps | {self._steering.model_path: self._steering.stamp}
        self._carryover = Carryover(
            self._adapters.listing().adapters,
            {path: stamps.get(path) or stamp_of(path) for path in self._weight_paths().values()},
            self._steering.state,
        )
        self._tell_supervisor(self._carryover)

    def _on_close(self, link: Link) -> None:
        self._table.drop_client(self._clients.pop(link))

    async def _perform(self, operation: Operation) -> Result:
        match operation:
            case calls.Abort():
                ended = await self._table.abort_caller_id(operation.caller_id)
                return Result(message=f"aborted {ended} live samples")
            case calls.ListAdapters():
                return self._adapters.listing()
            case calls.SeekKvEvents():
                if not self._engine.publishes_kv_events:
                    raise RequestError("UNIMPLEMENTED", "KV events need --kv-events-config")
                return self._kv_history.subscribe(operation.last_sequence)
            case calls.ReadKvEvents():
                return await self._kv_history.read(operation.position)
        assert isinstance(operation, calls.Control)
        began, failure = time.monotonic(), ""
        try:
            result = await self._perform_control(operation)
            failure = "" if result.success else result.message or "no cause was given"
            return result
        except RequestError as error:
            failure = error.message
            raise
        finally:
            if not isinstance(operation, calls.AdminOperation):
                name = type(operation).__name__
                self._tell_supervisor(ControlEnded(name, time.monotonic() - began, failure))

    async def _perform_control(self, operation: calls.Control) -> Result:
        control = self._control
        match operation:
            case calls.FlushCache():
                return await control.run(operation, lambda: self._flush(operation))
            case calls.StartProfile():
                return await self._start_profile(operation)
            case calls.LoadAdapter() | calls.UnloadAdapter() if not self._engine.facts.has_lora:
                # A scheduler would crash.
                raise cannot("LoRA needs --enable-lora")
            case calls.LoadAdapter():
                return await control.run(operation, lambda: self._adapters.load(operation.adapter))
            case calls.UnloadAdapter():
                return await control.outlast(operation, self._adapters.unload(operation))
            case calls.Pause() | calls.Continue() | calls.UpdateWeights():
                return await control.run(operation, lambda: self._steering.perform(operation))
            case calls.SetLogLevel(log_level=str(level)):
                set_level(level)
        return await control.run(operation, lambda: control.broadcast(operation))

    async def _start_profile(self, start: calls.StartProfile) -> Result:
        start.output_dir = await asyncio.to_thread(make_trace_folder, start.output_dir)
        result = await self._control.run(start, lambda: self._control.broadcast(start))
        if result.success:
            result.message = f"the traces will be in {start.output_dir}"
        return result

    async def _flush(self, flush: calls.FlushCache) -> Result:
        if self._steering.state.pause:
            # Nothing ends during a pause, and a flush that waits would count the retracted.
            flush = calls.FlushCache(0)
        elif not len(self._table):
            # Only a probe or an aborted request can be in the way, so wait those out.
            flush = calls.FlushCache(max(flush.timeout, self._settings.stall_timeout))
        result = await self._control.broadcast(flush)
        if not result.success and not result.message:
            result.message = "the cache is in use: requests are in flight"
        return result


def _is_work(rid: str, tokens: list[int], detail: Detail | None) -> bool:
    if rid.startswith(PROBE_PREFIX):
        return False
    if detail is None or detail.finish is None:
        return bool(tokens)
    return detail.finish.reason != "abort"


def _is_nan(rid: str, detail: Detail | None) -> bool:
    finish = detail and detail.finish
    return bool(finish and finish.fault == "nan" and not rid.startswith(PROBE_PREFIX))
