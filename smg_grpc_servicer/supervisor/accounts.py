"""What callers got from every worker that there has been, also from one that was killed."""

import contextlib
import os
from collections import Counter

from smg_grpc_servicer.ipc.ledger import OpenCall, read_ledger
from smg_grpc_servicer.logs.requests import RequestLines, ids_of
from smg_grpc_servicer.outcomes import HARMS, OUTCOMES, Outcome
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.stats import RequestStats
from smg_grpc_servicer.supervisor.processes import Process


class Accounts:
    def __init__(self, settings: Settings) -> None:
        self.stats = RequestStats()
        self._logs_every_request = settings.log_requests
        self._lines = RequestLines("supervisor", settings.request_lines_format)
        self._of_ended = Counter(dict.fromkeys(OUTCOMES, 0))
        self._reported: dict[Process, list[int]] = {}
        self._ledgers: dict[Process, int] = {}

    @property
    def outcomes(self) -> dict[Outcome, int]:
        return {
            outcome: self._of_ended[outcome] + sum(each[at] for each in self._reported.values())
            for at, outcome in enumerate(OUTCOMES)
        }

    @property
    def hurt(self) -> int:
        return sum(count for outcome, count in self.outcomes.items() if outcome in HARMS)

    def open(self, worker: Process, ledger_path: str) -> None:
        self._reported[worker] = [0] * len(OUTCOMES)
        # Without /proc, its reports are all that there is.
        with contextlib.suppress(OSError):
            self._ledgers[worker] = os.open(ledger_path, os.O_RDONLY)

    def on_report(self, worker: Process, counts: list[int]) -> None:
        if worker in self._reported:
            self._reported[worker] = counts

    def close(self, worker: Process) -> None:
        """Its open calls have ended with it."""
        counts = self._reported.pop(worker, [])
        cut: list[OpenCall] = []
        if (ledger := self._ledgers.pop(worker, None)) is not None:
            counts, cut = read_ledger(ledger)
            os.close(ledger)
        self._of_ended.update(dict(zip(OUTCOMES, counts, strict=False)))
        for call in cut:
            self._of_ended["failed"] += call.method != "Resume"
            self.stats.count_rpc(call.method, "UNAVAILABLE")
            ending = {"status": "UNAVAILABLE", "outcome": "failed", "error": worker.describe_end()}
            fields = ids_of(call.request_id, call.traceparent) | {"method": call.method} | ending
            if self._logs_every_request:
                self._lines.write("INFO", fields)
            else:
                self._lines.tell_of_harm(fields)

    def close_all(self) -> None:
        for worker in list(self._reported):
            self.close(worker)
        self._lines.close()
