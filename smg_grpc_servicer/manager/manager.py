"""Joins the workers' sockets to the engine, and passes what the engine does on as evidence."""

import time
from collections.abc import Callable

from smg_grpc_servicer.health.gaps import GapDetector
from smg_grpc_servicer.ipc.answering import Answerer
from smg_grpc_servicer.ipc.calls import Call, Gate, Identify, Result, ToManager
from smg_grpc_servicer.ipc.link import Link
from smg_grpc_servicer.ipc.reports import ControlEnded, EngineReport
from smg_grpc_servicer.ipc.work import PROBE_PREFIX, Cancel, Detail, Embed, Generate
from smg_grpc_servicer.logs.outlet import dropped_log_lines
from smg_grpc_servicer.manager.engine import Engine, EngineRow
from smg_grpc_servicer.manager.operations import Operations
from smg_grpc_servicer.manager.ranks import Ranks
from smg_grpc_servicer.manager.requests import Client
from smg_grpc_servicer.settings import Settings

# While new requests wait for the last running one to end.
_QUICK_TICK = 0.02


class RequestManager:
    def __init__(
        self, engine: Engine, settings: Settings, tell_supervisor: Callable[[ControlEnded], None]
    ) -> None:
        self._tick = settings.tick
        # A follower node has schedulers, but hears nothing from them.
        rank_count = 0 if settings.is_follower else engine.facts.dp_size
        self._ranks = Ranks(engine, rank_count, settings.stall_timeout, time.monotonic())
        self._gaps = GapDetector(settings.tick, settings.stall_timeout, time.monotonic())
        self._operations = Operations(
            engine, self._ranks, settings, self._set_gate, tell_supervisor
        )
        self._table = self._operations.table
        self._clients: dict[Link, Client] = {}
        self._answerer = Answerer(self._operations.perform)

    @property
    def until_next_report(self) -> float:
        return min(self._tick, _QUICK_TICK) if self._table.gate.stops == "new" else self._tick

    def set_control_timeout(self, seconds: float) -> None:
        self._operations.control.longest_budget = seconds

    def accept(self) -> Link:
        link = Link(ToManager, self._on_message, self._on_close)
        self._clients[link] = Client(link)
        return link

    def step(self) -> EngineReport:
        now, table = time.monotonic(), self._table
        if gap := self._gaps.tick(now):
            for tracker in self._ranks.trackers:
                tracker.was_not_watched(gap, now)
        self._ranks.step(now)
        admitted = {adapter.lora_name for adapter, _ in table.gate.adapters.values()}
        return EngineReport(
            sent_at=now,
            ranks=[tracker.evidence for tracker in self._ranks.trackers],
            pending_requests=len(table),
            dropped_log_lines=dropped_log_lines(),
            begun=table.in_schedulers,
            behind_siblings=table.behind_siblings,
            adapters_in_use=[name for name in table.adapter_users if name not in admitted],
        )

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
                self._operations.weights.trial.on_finished(rid, finish)

    def on_health_signal(self, rid: str | None, echo: str | None) -> None:
        self._ranks.on_health_signal(rid, echo, time.monotonic())

    def on_control_reply(self, call_id: str | None, result: Result) -> None:
        self._operations.control.on_reply(call_id, result)

    def on_kv_events(self, dp_rank: int, sequence: int, payload: bytes) -> None:
        self._operations.kv_history.append(dp_rank, sequence, payload)

    def _set_gate(self, gate: Gate) -> None:
        for link in self._clients:
            link.send(gate)
        self._table.set_gate(gate)

    def _on_message(self, link: Link, message: Generate | Embed | Cancel | Call | Identify) -> None:
        client = self._clients[link]
        match message:
            case Generate() | Embed():
                self._table.submit(client, message)
            case Cancel():
                self._table.cancel(client, message.keys)
            case Identify():
                client.segment_prefix, client.serial = message.segment_prefix, message.serial
                link.send(self._table.gate)
            case Call():
                self._answerer.on_call(link, message)

    def _on_close(self, link: Link) -> None:
        self._table.drop_client(self._clients.pop(link))


def _is_work(rid: str, tokens: list[int], detail: Detail | None) -> bool:
    if rid.startswith(PROBE_PREFIX):
        return False
    if detail is None or detail.finish is None:
        return bool(tokens)
    return detail.finish.reason != "abort"


def _is_nan(rid: str, detail: Detail | None) -> bool:
    finish = detail and detail.finish
    return bool(finish and finish.fault == "nan" and not rid.startswith(PROBE_PREFIX))
