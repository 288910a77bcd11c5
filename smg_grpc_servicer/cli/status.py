import argparse
import functools
import json
import time
from collections.abc import Iterable, Sequence

import grpc
from google.protobuf.json_format import MessageToDict
from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from smg_grpc_servicer.cli import client
from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.logs.lines import TIME_FORMAT
from smg_grpc_servicer.proto.status_pb2 import (
    Event,
    GetHistoryRequest,
    GetStatusRequest,
    Rank,
    RecoveryStatus,
    ServerStatus,
    WatchStatusRequest,
)
from smg_grpc_servicer.proto.status_pb2_grpc import StatusStub
from smg_grpc_servicer.recovery.wording import describe_step

_ROLES = ("supervisor", "manager", "worker", "controller", "scheduler", "standby", "weight-cache")
_COLOURS = {
    **dict.fromkeys(("serving", "SERVING", "idle", "busy", "done"), "green"),
    **dict.fromkeys(("failed", "NOT_SERVING", "stalled", "hung", "dead"), "red"),
}


def run(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument(
        "address", nargs="?", default=client.health_address(), help="default: %(default)s"
    )
    parser.add_argument("--watch", action="store_true", help="keep it up to date")
    parser.add_argument("--json", action="store_true", help="print one line of JSON per status")
    parser.add_argument("--pids", choices=_ROLES, help="print only the pids of these processes")
    parser.add_argument(
        "--events",
        type=int,
        default=10,
        metavar="N",
        help="the newest N of the history (default: 10)",
    )
    client.add_connection_flags(parser)
    args = parser.parse_args(argv)
    try:
        with client.open_channel(args) as channel:
            stub, metadata = StatusStub(channel), client.metadata(args)
            # With a deadline also under --watch: a frozen server would leave the screen empty.
            status = stub.GetStatus(GetStatusRequest(), timeout=5, metadata=metadata)
            if args.pids:
                return _print_pids(status, args.pids)
            statuses = (
                stub.WatchStatus(WatchStatusRequest(), metadata=metadata)
                if args.watch
                else [status]
            )

            def newest_events() -> Sequence[Event]:
                try:
                    events = stub.GetHistory(
                        GetHistoryRequest(), timeout=2, metadata=metadata
                    ).events
                except grpc.RpcError:
                    # An older server, or a worker whose supervisor is frozen.
                    return []
                return list(events[max(0, len(events) - args.events) :])

            views = ((each, newest_events() if args.events > 0 else []) for each in statuses)
            _show(views, as_json=args.json, live=args.watch)
    except grpc.RpcError as error:
        raise client.call_failed(args, error) from None
    return 0


def _print_pids(status: ServerStatus, role: str) -> int:
    pids = [process.pid for process in status.processes if process.role == role]
    if not pids:
        raise FatalError(f"the server has no {role}, and is {status.phase}")
    print(*pids, sep="\n")
    return 0


def _show(
    views: Iterable[tuple[ServerStatus, Sequence[Event]]], *, as_json: bool, live: bool
) -> None:
    console = Console()
    if live and console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as screen:
            for status, events in views:
                screen.update(render(status, events), refresh=True)
        return
    as_dict = functools.partial(
        MessageToDict, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    for status, events in views:
        if as_json:
            print(json.dumps(as_dict(status) | {"history": list(map(as_dict, events))}), flush=True)
        else:
            console.print(render(status, events))


def render(status: ServerStatus, events: Sequence[Event]) -> Group:
    heading = Text.assemble(
        (f"{status.model}  " if status.model else "", "bold"),
        _coloured(status.phase),
        f" for {status.phase_age_seconds:.0f} s  (instance {status.instance_id})",
    )
    verdicts = [
        (v.service or '""', _coloured("SERVING" if v.serving else "NOT_SERVING"), v.reason)
        for v in status.verdicts
    ]
    workers = [
        (
            *(w.worker, _coloured(w.state), f"{w.steps_done}/{w.steps_total}"),
            *(f"{w.queue_wait_seconds:.1f} s", f"{w.duration_seconds:.1f} s", w.error),
        )
        for w in status.warmup.workers
    ]
    tables = (
        _table("Service,Verdict,Reason", verdicts),
        _table(
            "Rank,State,Signal,Progress,Running,Waiting,KV,Reason", map(_rank_row, status.ranks)
        ),
        _table("Worker,Warm-up,Steps,Queued,Took,Error", workers),
        _table("Patch turned off,Cost", ((p.name, p.cost) for p in status.disabled_patches)),
    )
    history = [_table("Began,Lasted,Event", map(_event_row, events))] if events else []
    notes = (
        _requests(status),
        *_warmup_steps(status),
        _timeouts(status),
        *_recovery(status.recovery),
    )
    return Group(heading, *(table for table in tables if table.row_count), *notes, *history)


def _requests(status: ServerStatus) -> Text:
    line = f"Requests in flight: {status.requests_in_flight}"
    if status.requests_in_flight:
        line += f", the oldest for {status.oldest_request_age_seconds:.1f} s"
    if status.weight_version not in ("", "default"):
        line += f". Weights: {status.weight_version}"
    if status.weights_id:
        line += f". Weights id: {status.weights_id}"
    return Text(line)


def _timeouts(status: ServerStatus) -> Text:
    limits = status.timeouts
    return Text(
        f"Timeouts: restart {limits.restart_seconds:.0f} s, resume {limits.resume_seconds:.0f} s, "
        f"warm-up {limits.warmup_seconds:.0f} s, control {limits.control_seconds:.0f} s"
    )


def _event_row(event: Event) -> tuple[object, ...]:
    lasted = f"{event.duration_seconds:.1f} s" if event.duration_seconds else "-"
    return (
        time.strftime(TIME_FORMAT, time.localtime(event.time_seconds)),
        lasted + (" so far" if event.ongoing else ""),
        f"{event.summary}: {event.reason}" if event.reason else event.summary,
    )


def _recovery(recovery: RecoveryStatus) -> list[Text]:
    if not (recovery.restarts_allowed or recovery.restarts):
        return []
    lines = [
        f"Engine restarts: {recovery.restarts}, with {recovery.restarts_left} of "
        f"{recovery.restarts_allowed} left this hour. Standby: {recovery.standby}. Requests held: "
        f"{recovery.requests_held}, quarantined: {recovery.requests_quarantined}",
        recovery.step
        and f"Restart, {recovery.step_seconds:.0f} s into its step: {describe_step(recovery)}",
        recovery.last_cause and f"Last restart: {recovery.last_cause}",
    ]
    return [Text(line) for line in lines if line]


def _warmup_steps(status: ServerStatus) -> list[Text]:
    workers = status.warmup.workers
    steps = {
        "Warmed": dict.fromkeys(name for worker in workers for name in worker.steps_run),
        "Not warmed": dict.fromkeys(name for worker in workers for name in worker.steps_skipped),
    }
    return [Text(f"{label}: {', '.join(names)}") for label, names in steps.items() if names]


def _rank_row(rank: Rank) -> tuple[object, ...]:
    load: tuple[object, ...] = ("-", "-", "-")
    if rank.HasField("load"):
        load = (
            rank.load.running_requests,
            rank.load.waiting_requests,
            f"{rank.load.token_usage:.0%}",
        )
    ages = (f"{rank.signal_age_seconds:.1f} s", f"{rank.progress_age_seconds:.1f} s")
    return (rank.dp_rank, _coloured(rank.state), *ages, *load, rank.reason)


def _table(headers: str, rows: Iterable[tuple[object, ...]]) -> Table:
    table = Table(box=box.ROUNDED)
    *fixed, prose = headers.split(",")
    for header in fixed:
        table.add_column(header, no_wrap=True)
    table.add_column(prose, overflow="fold")
    for row in rows:
        # As Text, so that brackets in an error are not read as markup.
        table.add_row(*(cell if isinstance(cell, Text) else Text(str(cell)) for cell in row))
    return table


def _coloured(word: str) -> Text:
    return Text(word, _COLOURS.get(word, "yellow"))
