import argparse
import asyncio
import signal
import sys
import time
from pathlib import Path

from smg_grpc_servicer.cli.serve_settings import parse_settings
from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.logs.lines import configure_logging
from smg_grpc_servicer.selftest import report
from smg_grpc_servicer.selftest.run import CHECKS, SelfTest
from smg_grpc_servicer.signals import ENDING_SIGNALS


def run(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument(
        "--only", type=_checks, metavar="CHECK[,CHECK...]", help=f"of {', '.join(CHECKS)}"
    )
    parser.add_argument(
        "--report",
        type=Path,
        default=Path("selftest.json"),
        metavar="FILE",
        help="for a bug report; two logs are written beside it (default: %(default)s)",
    )
    configure_logging("selftest", "warning", "text")
    settings = parse_settings(parser, argv)
    args = parser.parse_known_args(argv)[0]
    logs = _claim_files(args.report)
    began = time.monotonic()

    def say(text: str) -> None:
        print(f"[{time.monotonic() - began:4.0f} s] {text}", file=sys.stderr, flush=True)

    test = SelfTest(settings, args.only or list(CHECKS), logs, say)
    ended_by = asyncio.run(_until_a_signal(test))
    result = test.report()
    # Whoever names a check has not had it passed by its being ruled out.
    if args.only and any(each.result != "passed" for each in result.checks.values()):
        result.passed = False
    report.write(result, args.report, settings)
    report.show(result)
    if failed := [name for name, each in result.checks.items() if each.result == "failed"]:
        print(f"Failed: {', '.join(failed)}.")
    else:
        print("Every check passed." if result.passed else "Not every check could run.")
    print(f"The report is in {args.report}, and the logs are in {logs[0]} and {logs[1]}.")
    return 128 + ended_by if ended_by else 0 if result.passed else 1


def _checks(text: str) -> list[str]:
    names = text.lower().replace(",", " ").split()
    if not names or not set(names) <= set(CHECKS):
        raise argparse.ArgumentTypeError(f"must name some of {', '.join(CHECKS)}, not {text!r}")
    return [name for name in CHECKS if name in names]


def _claim_files(path: Path) -> tuple[Path, Path]:
    """Now, and not after half an hour of loading."""
    logs = (path.parent / f"{path.stem}-server.log", path.parent / f"{path.stem}-offline.log")
    try:
        for each in (path, *logs):
            each.open("a").close()
    except OSError as error:
        raise FatalError(
            f"cannot write {error.filename}: {error.strerror}. Name another place with --report"
        ) from None
    return logs


async def _until_a_signal(test: SelfTest) -> int:
    """The signal's number, or 0. A second one does not cut the cleaning up short."""
    running = asyncio.create_task(test.run())
    received: list[int] = []

    def end(number: int) -> None:
        if not received:
            received.append(number)
            running.cancel()

    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, end, number)
    await asyncio.wait([running])
    if not running.cancelled():
        running.result()
    return received[0] if received else 0
