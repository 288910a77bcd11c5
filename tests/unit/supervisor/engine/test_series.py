"""On files that prometheus_client writes, as it does in a scheduler."""

import shutil
from pathlib import Path

import pytest
from prometheus_client import Counter, Gauge, Histogram, values
from prometheus_client.multiprocess import MultiProcessCollector

from smg_grpc_servicer.supervisor.engine.series import EngineSeries
from tests.support.readers import in_background


@pytest.fixture
def series(tmp_path):
    return EngineSeries(str(tmp_path))


@pytest.fixture
def write(series, monkeypatch):
    """One process of a run counts some tokens, and sets its gauges to that number."""

    def write(run, pid, tokens):
        folder = Path(series.folder_of(run), "sglangs-own")
        folder.mkdir(exist_ok=True)
        monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(folder))
        monkeypatch.setattr(values, "ValueClass", values.MultiProcessValue(lambda: pid))
        Counter("tokens", "Tokens.", ["mode"], registry=None).labels("decode").inc(tokens)
        Histogram("sizes", "Sizes.", buckets=[2, 10], registry=None).observe(tokens)
        for mode in ("all", "mostrecent", "livesum"):
            Gauge(mode, "A gauge.", multiprocess_mode=mode, registry=None).set(tokens)
        return folder

    return write


def shown(metrics):
    return {
        " ".join([sample.name, *sample.labels.values()]): sample.value
        for metric in metrics
        for sample in metric.samples
    }


def test_one_run_shows_what_the_library_would(series, write):
    write(1, 100, 1)
    folder = write(1, 101, 5)
    expected = MultiProcessCollector(None, str(folder)).collect()
    assert shown(series.collect(1)) == shown(expected)
    assert {(m.name, m.type, m.documentation) for m in series.collect(1)} == {
        (m.name, m.type, m.documentation) for m in expected
    }


def test_gauges_and_files_end_with_their_run_and_counts_go_on(series, write, tmp_path):
    for run, tokens in ((1, 1), (2, 20)):
        write(run, 100 + run, tokens)
        series.retire(run)
        series.retire(run)
        assert {metric.name for metric in series.collect(run)} == {"tokens", "sizes"}
        assert list(tmp_path.iterdir()) == []
    write(3, 103, 5)
    assert shown(series.collect(3)) == {
        "all 103": 5,
        "mostrecent": 5,
        "livesum": 5,
        "tokens_total decode": 26,
        "sizes_bucket 2.0": 1,
        "sizes_bucket 10.0": 2,
        "sizes_bucket +Inf": 3,
        "sizes_count": 3,
        "sizes_sum": 26,
    }


def test_counts_stay_while_the_next_run_is_current_and_the_last_is_not_yet_retired(series, write):
    write(1, 101, 7)
    series.folder_of(2)
    seen = shown(series.collect(2))
    assert (seen["tokens_total decode"], "mostrecent" in seen) == (7, False)


def test_a_standby_shows_no_gauge_and_its_death_takes_nothing_away(series, write):
    write(1, 101, 7)
    folder = write(2, 102, 0)
    before = shown(series.collect(1))
    series.retire(2)
    assert (shown(series.collect(1)), "all 102" in before) == (before, False)
    assert not folder.parent.exists()


def test_counts_do_not_go_back_when_sglang_removes_its_folder(series, write):
    folder = write(1, 101, 7)
    series.collect(1)
    shutil.rmtree(folder)
    assert shown(series.collect(1))["tokens_total decode"] == 7
    series.retire(1)
    assert shown(series.collect(2))["tokens_total decode"] == 7


def test_an_empty_or_damaged_file_spoils_no_other(series, write, caplog):
    folder = write(1, 101, 7)
    (folder / "counter_102.db").touch()
    (folder / "counter_103.db").write_bytes(b"\x7f" * 100)
    series.retire(1)
    assert shown(series.collect(2))["tokens_total decode"] == 7
    assert ["counter_103.db" in message for message in caplog.messages] == [True]


def test_a_scrape_beside_retirements_counts_each_run_once(series, write):
    runs = range(40)
    for run in runs:
        write(run, 100 + run, 1)
    retiring = in_background(lambda: [series.retire(run) for run in runs])
    totals = {shown(series.collect(20))["tokens_total decode"]}
    while not retiring.done():
        totals.add(shown(series.collect(20))["tokens_total decode"])
    retiring.result()
    assert totals == {len(runs)}
