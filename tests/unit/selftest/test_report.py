import json

from smg_grpc_servicer.selftest.findings import Finding, passed
from smg_grpc_servicer.selftest.report import Report, write
from smg_grpc_servicer.selftest.timeouts import recommend
from smg_grpc_servicer.settings import Settings


def test_an_error_that_quotes_secrets_is_written_without_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdef")
    settings = Settings(
        admin_api_key='ad"min', engine_argv=["--store-password=opensesame", "--dtype", "half"]
    )
    detail = 'half hf_abcdef ad"min opensesame s3://me:pw@bucket/model?signature=xyz'
    write(Report(checks={"start": Finding("failed", detail)}), tmp_path / "report", settings)
    written = json.loads((tmp_path / "report").read_text())["checks"]["start"]["detail"]
    assert written == "half [hidden] [hidden] [hidden] s3://bucket/model?"


def test_the_timeouts_for_a_large_model():
    findings = {
        "start": passed("", seconds=600),
        "prefill": passed("", slowest_step_seconds=14),
        "kill": passed("", restart_seconds=450),
        "throughput": passed("", streams=256, tokens_per_second=8192),
    }
    assert {each.name: each.seconds for each in recommend(findings, 131072)} == {
        "--stall-timeout": 42,
        "--hang-timeout": 252,
        "startup probe": 1200,
        "--restart-timeout": 1200,
        "--drain-timeout": 512,
    }


def test_nothing_is_recommended_that_was_not_measured():
    assert recommend({"start": Finding("failed", ""), "kill": Finding("not run", "")}, 0) == []
