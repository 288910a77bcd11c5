"""The series that SGLang's processes write under --enable-metrics, in a folder for each run."""

import contextlib
import logging
import os
import shutil
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from prometheus_client.core import Metric
from prometheus_client.multiprocess import MultiProcessCollector

from smg_grpc_servicer.errors import one_line

logger = logging.getLogger(__name__)

# What each file of counters or histograms held when it was last read. A file can go before its
# run is retired: SGLang removes its folder when the request manager exits by itself.
_Readings = dict[str, list[Metric]]
_DAMAGE = (OSError, RuntimeError, ValueError, struct.error)


class _Ledger(NamedTuple):
    """Replaced whole, so that a scrape counts each run once without taking a lock."""

    retired: list[Metric]
    runs: dict[int, _Readings]


class EngineSeries:
    """`collect` may run in a thread of its own, beside the other methods."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._ledger = _Ledger([], {})
        # By run, what its folder has had: each folder, and a descriptor of each file.
        self._kept: dict[int, dict[str, int | None]] = {}

    def restore(self) -> None:
        """Puts back what a cleaner of old files has removed. Its writers have it mapped still."""
        for run in self._ledger.runs:
            kept = self._kept.setdefault(run, {str(self._folder(run)): None})
            with contextlib.suppress(OSError):
                for path, file in kept.items():
                    if file is None:
                        os.makedirs(path, exist_ok=True)
                    elif not os.path.lexists(path):
                        os.symlink(f"{os.path.realpath('/proc/self')}/fd/{file}", path)
                for folder, _, _ in os.walk(self._folder(run)):
                    kept.setdefault(folder)
                for path in self._files(run):
                    if path not in kept:
                        kept[path] = os.open(path, os.O_RDONLY)

    def folder_of(self, run: int) -> str:
        """Make the run's PROMETHEUS_MULTIPROC_DIR."""
        os.makedirs(self._folder(run), exist_ok=True)
        retired, runs = self._ledger
        self._ledger = _Ledger(retired, {run: {}} | runs)
        return str(self._folder(run))

    def retire(self, run: int) -> None:
        """Once the run's processes are gone. Its gauges end, and its counts stay in the sums."""
        self.restore()
        retired, runs = self._ledger
        if run in runs:
            retired = _summed([*retired, *self._counts(run, runs[run])])
            self._ledger = _Ledger(retired, {each: runs[each] for each in runs if each != run})
        shutil.rmtree(self._folder(run), ignore_errors=True)
        for file in filter(None, self._kept.pop(run, {}).values()):
            os.close(file)

    def collect(self, run: int) -> Iterable[Metric]:
        """The gauges of this run, and the counters and histograms of every run so far."""
        retired, runs = self._ledger
        counts = [metric for each in runs for metric in self._counts(each, runs[each])]
        gauges = [path for path in self._files(run) if _holds_gauges(path)]
        return [*_summed([*retired, *counts]), *(_read(gauges) or [])]

    def _counts(self, run: int, readings: _Readings) -> list[Metric]:
        fresh = {}
        for path in self._files(run):
            if not _holds_gauges(path) and (metrics := _read([path])):
                fresh[path] = readings[path] = metrics
        return [metric for metrics in (readings | fresh).values() for metric in metrics]

    def _files(self, run: int) -> list[str]:
        # SGLang makes a folder of its own inside ours. A walk passes over one that has just gone.
        return [
            os.path.join(folder, name)
            for folder, _, names in os.walk(self._folder(run))
            for name in names
            if name.endswith(".db")
        ]

    def _folder(self, run: int) -> Path:
        return Path(self._directory, str(run))


def _holds_gauges(path: str) -> bool:
    return os.path.basename(path).startswith("gauge_")


def _read(paths: list[str]) -> list[Metric] | None:
    """It takes no lock of the writers, so a frozen scheduler holds nothing up."""
    try:
        with contextlib.suppress(FileNotFoundError):
            # A file is empty for a moment after it is made.
            return list(MultiProcessCollector.merge(filter(os.path.getsize, paths)))
    except _DAMAGE as error:
        logger.warning("cannot read SGLang's series in %s: %s", ", ".join(paths), one_line(error))
    return None


def _summed(metrics: Iterable[Metric]) -> list[Metric]:
    """Counts add up sample by sample, and so do a histogram's cumulative buckets."""
    families: dict[str, Metric] = {}
    sums: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
    for metric in metrics:
        if metric.name not in families:
            families[metric.name] = Metric(metric.name, metric.documentation, metric.type)
        for sample in metric.samples:
            key = (metric.name, sample.name, tuple(sorted(sample.labels.items())))
            sums[key] = sums.get(key, 0.0) + sample.value
    for (family, name, labels), value in sums.items():
        families[family].add_sample(name, dict(labels), value)
    return list(families.values())
