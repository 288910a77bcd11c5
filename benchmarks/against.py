"""The working tree beside a git revision: in turns, on one SGLang, with each ratio's noise."""

import contextlib
import statistics
import subprocess
import sys

import psutil
from rich.console import Console
from rich.table import Table

from benchmarks import contenders, starts
from benchmarks.contenders import OURS
from benchmarks.load import metered, microseconds_of, resident_mib, run_streams
from benchmarks.pairs import ratio_and_noise
from tests.support.models import CPU_FLAGS
from tests.support.quick_starts import models_other_than
from tests.support.server import ROOT

TURNS_A_ROUND = 4
THROUGHPUT = "tokens/s, 128 streams"


def commit_of(revision):
    """None if git does not know it."""
    command = ["git", "rev-parse", "--verify", "--quiet", "--short", f"{revision}^{{commit}}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


def measure(directory, rounds, record, commit):
    folders = {
        OURS: _install(ROOT, directory / "ours"),
        commit: _install(_export(commit, directory / "source"), directory / commit),
    }
    # Untimed, since the first start compiles SGLang's bytecode and fills the page cache.
    with _running(folders[OURS], directory):
        pass
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", flush=True)
        _one_round(dict(list(folders.items())[:: -1 if number % 2 else 1]), directory, record)


def _export(commit, folder):
    folder.mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def _install(source, folder):
    """Anew for each run. Every other package comes from this environment, so only ours differs."""
    options = ("--quiet", "--no-cache", "--no-deps", "--compile-bytecode", "--target", folder)
    command = [contenders.UV, "pip", "install", "--python", sys.executable, *options, source]
    subprocess.run(command, check=True)
    return folder


@contextlib.contextmanager
def _running(folder, directory):
    # The folder comes before this environment's own install of the package.
    env = {"PYTHONPATH": str(folder), "SGLANG_DISABLED_MODEL_ARCHS": models_other_than("gpt2")}
    flags = (*CPU_FLAGS, *contenders.tiny_model(), "--engine-restarts", 9, "--standby", "on")
    options = {"command": (folder / "bin" / "smg-servicer", "serve"), "env": env, "cwd": directory}
    print(f"starting: {folder.name}", flush=True)
    with contenders.Contender(directory, *flags, **options) as server:
        yield contenders.wait_healthy(server, folder.name)


def _one_round(folders, directory, record):
    """On new servers, since two starts of the same code differ too."""
    with contextlib.ExitStack() as stack:
        servers, lives = {}, {}
        for name, folder in folders.items():
            lives[name] = stack.enter_context(contextlib.ExitStack())
            server = servers[name] = lives[name].enter_context(_running(folder, directory))
            record(starts.START, name, server.seconds_to_ready)
            # Or its imports would run beside what is measured next.
            server.wait_standby()
            run_streams(server.address, 128, 16)
        for name in contenders.in_turns(servers, TURNS_A_ROUND, "load"):
            _one_turn(servers[name], name, record)
        for name, server in servers.items():
            for role in ("supervisor", "worker", "manager"):
                processes = map(psutil.Process, server.pids(role))
                record(f"{role} memory (MiB)", name, resident_mib(processes))
        for name, server in servers.items():
            record(starts.RECOVERY, name, starts.seconds_to_recover(server))
            # Before its next standby takes the cores from the other's recovery.
            lives[name].close()


def _one_turn(server, name, record):
    processes = server.front_end()
    many, cost = metered(processes, server.address, 128, 64)
    record("CPU per token (us)", name, cost)
    record(THROUGHPUT, name, many.tokens / many.seconds)
    record("inter-token, 128 streams (ms)", name, many.inter_token * 1000)
    _, cost = microseconds_of(processes, run_streams, server.address, 128, range(1, 9), 1000)
    record("CPU per short request (us)", name, cost / 128)
    alone = [run_streams(server.address, 1, 32) for _ in range(5)]
    first, between = [run.first_token for run in alone], [run.inter_token for run in alone]
    record("first token, 1 stream (ms)", name, statistics.median(first) * 1000)
    record("inter-token, 1 stream (ms)", name, statistics.median(between) * 1000)


def verdict(measure, interval):
    if interval is None:
        return "too few pairs"
    low, high = interval
    if low <= 1 <= high:
        return "within noise"
    return "better" if (low > 1) == (measure == THROUGHPUT) else "WORSE"


def report(samples, commit):
    table = Table("Measure", "Pairs", "Ours", commit, f"Ours / {commit}", "95% interval", "")
    for measure, by_contender in samples.items():
        if len(by_contender) < 2:
            continue
        pair = by_contender[OURS], by_contender[commit]
        ratio, interval = ratio_and_noise(*pair)
        table.add_row(
            *(measure, str(min(map(len, pair)))),
            *(f"{statistics.median(values):.4g}" for values in pair),
            f"{ratio:.3f}",
            "{:.3f} to {:.3f}".format(*interval) if interval else "",
            verdict(measure, interval),
        )
    Console(width=140).print(table)
