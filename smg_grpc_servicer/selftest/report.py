"""The self-test's result, as tables for the operator and as JSON for a bug report."""

import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from smg_grpc_servicer.flags import SHARED_FLAGS
from smg_grpc_servicer.selftest.findings import Finding
from smg_grpc_servicer.selftest.timeouts import Timeout
from smg_grpc_servicer.settings import Settings

_COLOURS = {"passed": "green", "failed": "red"}
_SECRET_NAME = re.compile(r"(^|[-_])(key|password|secret|credentials?|token)$", re.IGNORECASE)
_URL_SECRETS = re.compile(r"(?<=://)[^/@\s]*@|(?<=\?)[^\s=]+=\S*")
# Replacing a shorter value would garble the text, and give the value away.
_SHORTEST_SECRET = 4


class Report(msgspec.Struct):
    passed: bool = False
    checks: dict[str, Finding] = {}
    timeouts: list[Timeout] = []
    versions: dict[str, str] = {}
    devices: list[str] = []
    disabled_patches: tuple[str, ...] = ()
    # As GetServerInfo gives them, so without text that could be a key.
    server_args: dict[str, Any] = {}


def write(report: Report, path: Path, settings: Settings) -> None:
    """An error's text comes from SGLang or a library, and may quote a flag or a variable."""
    secrets = sorted(_secrets(settings), key=len, reverse=True)

    def cleaned(finding: Finding) -> Finding:
        detail = _URL_SECRETS.sub("", finding.detail)
        for secret in secrets:
            detail = detail.replace(secret, "[hidden]")
        return msgspec.structs.replace(finding, detail=detail)

    checks = {name: cleaned(finding) for name, finding in report.checks.items()}
    encoded = msgspec.json.encode(msgspec.structs.replace(report, checks=checks))
    path.write_bytes(msgspec.json.format(encoded, indent=2) + b"\n")


def _secrets(settings: Settings) -> set[str]:
    words = [part for word in settings.engine_argv for part in word.split("=", 1)]
    named = [*os.environ.items(), *settings.engine_config.items(), *itertools.pairwise(words)]
    values = [value for name, value in named if _SECRET_NAME.search(name)]
    values += [getattr(settings, flag.name) for flag in SHARED_FLAGS if flag.secret]
    return {value for value in values if isinstance(value, str) and len(value) >= _SHORTEST_SECRET}


def show(report: Report) -> None:
    console = Console()
    checks = (
        (
            Text(name),
            Text(finding.result, _COLOURS.get(finding.result, "yellow")),
            Text(finding.detail),
        )
        for name, finding in report.checks.items()
    )
    console.print(_table("Check", "Result", "What was seen", checks))
    if report.timeouts:
        rows = ((Text(t.name), Text(str(t.seconds)), Text(t.because)) for t in report.timeouts)
        console.print(_table("Recommended", "Seconds", "Because", rows))


def _table(name: str, value: str, prose: str, rows: Iterable[tuple[Text, Text, Text]]) -> Table:
    table = Table(box=box.ROUNDED)
    table.add_column(name, no_wrap=True)
    table.add_column(value, no_wrap=True)
    table.add_column(prose, overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table
