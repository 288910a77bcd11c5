"""Each alert under `promtool test rules`, and its link to the runbook."""

import json
import re
from pathlib import Path

import pytest
import yaml

from smg_grpc_servicer.outcomes import OUTCOMES
from smg_grpc_servicer.settings import Settings
from tests.chart.helm import CHART, NAMESPACE, alert_rules, helm, pod_templates, render
from tests.chart.kubelet import settings_of
from tests.chart.prometheus import write_rules
from tests.chart.tools import program, run
from tests.support.server import ROOT

# As text throughout: to promtool, 0x60 is a run of zeros and not a number.
CASES = yaml.load(Path(__file__).with_name("alert_cases.yaml").read_text(), yaml.BaseLoader)
JOB = "models/smg-x"


def with_alerts(replicas=1, interval=15, **alerts):
    monitoring = {"alerts": {"enabled": True, **alerts}, "intervalSeconds": interval}
    return render(replicas=replicas, monitoring=monitoring, router={"enabled": True})


@pytest.fixture(scope="module")
def objects():
    return with_alerts()


def check_with_promtool(directory, objects, name, case):
    def expected(alert):
        labels = {"job": JOB, "namespace": NAMESPACE, **alert}
        link = f"docs/runbook.md#{name.lower()}"
        annotations = {"summary": labels.pop("summary"), "runbook_url": link}
        return {"exp_labels": labels, "exp_annotations": annotations}

    interval = f"{case.get('seconds', 15)}s"
    test = {
        "interval": interval,
        "input_series": [
            {"series": series if "job=" in series else series.replace("{", f'{{job="{JOB}", ')}
            | {"values": values}
            for series, values in case["series"].items()
        ],
        "alert_rule_test": [
            {"alertname": name, "eval_time": time, "exp_alerts": list(map(expected, alerts))}
            for time, alerts in case["firing"].items()
        ],
    }
    test["promql_expr_test"] = [
        {"expr": expr, "eval_time": time, "exp_samples": [{"labels": "{}", "value": value}]}
        for expr, time, value in case.get("values", ())
    ]
    rules, path = str(write_rules(directory, objects)), directory / "test.yaml"
    path.write_text(
        json.dumps({"rule_files": [rules], "evaluation_interval": interval, "tests": [test]})
    )
    assert "SUCCESS" in run(program("promtool"), "test", "rules", path)


@pytest.mark.parametrize(
    ("name", "case"),
    [pytest.param(name, case, id=name) for name, cases in CASES.items() for case in cases],
)
def test_an_alert_fires_when_it_should_and_only_then(tmp_path, objects, name, case):
    if "seconds" in case:
        objects = with_alerts(interval=int(case["seconds"]))
    check_with_promtool(tmp_path, objects, name, case)


def test_every_alert_is_seen_both_firing_and_quiet(objects):
    assert set(CASES) == set(alert_rules(objects))
    for name, cases in CASES.items():
        outcomes = {bool(alerts) for case in cases for alerts in case["firing"].values()}
        assert outcomes == {True, False}, name


def test_a_release_of_no_replicas_misses_no_target(tmp_path):
    case = {"series": {}, "firing": {"30m": []}}
    check_with_promtool(tmp_path, with_alerts(replicas=0), "SmgServicerTargetMissing", case)


def test_a_release_of_no_replicas_has_no_outage():
    assert not {"SmgServicerNoReadyReplica", "SmgServicerNoRouter"} & set(
        alert_rules(with_alerts(replicas=0))
    )


def of_the_router(name, **labels):
    pairs = "".join(f', {label}="{value}"' for label, value in labels.items())
    return f'{name}{{job="{JOB}-router", instance="r"{pairs}}}'


def failures_within(window):
    return f"sum(sum_over_time(job:smg_servicer_client_failures:count[{window}]))"


def test_a_healthy_hour_with_cancels_bad_requests_and_retries_fires_nothing(tmp_path, objects):
    responses, errors = "smg_http_responses_total", "smg_router_request_errors_total"
    steady = (
        of_the_router("up"),
        of_the_router("smg_worker_health"),
        'up{instance="a"}',
        'smg_servicer_health_serving{instance="a", service="readiness"}',
        'smg_servicer_warmup_steps_done{instance="a"}',
    )
    rising = (
        *(
            of_the_router(responses, path="/v1/completions", status_code=code)
            for code in (200, 400, 404, 499)
        ),
        *(
            of_the_router(errors, error_type=kind)
            for kind in ("validation_error", "no_workers", "backend_error")
        ),
        of_the_router("smg_worker_retries_total"),
        *(
            f'smg_servicer_requests_total{{instance="a", outcome="{outcome}"}}'
            for outcome in ("ok", "cancelled", "invalid")
        ),
    )
    requests = "sum(sum_over_time(job:smg_servicer_client_requests:count[2h]))"
    values = [
        ("count(count_over_time(ALERTS{alertstate='firing'}[1h])) or vector(0)", "1h", 0),
        (failures_within("2h"), "1h", 0),
        (requests, "1h", 4 * 10 * 239),
    ]
    series = dict.fromkeys(steady, "1x240") | dict.fromkeys(rising, "0+10x240")
    check_with_promtool(tmp_path, objects, "", {"series": series, "firing": {}, "values": values})


def test_failures_count_exactly_across_new_series_lost_scrapes_and_restarts(tmp_path, objects):
    errors = "smg_router_request_errors_total"
    series = {
        of_the_router("up"): "1x40",
        of_the_router(errors, error_type="backend_error"): "_x4 3 3 stale _x3 4x3 2x20",
        # Its last scrape is its only one with these.
        'up{instance="gone"}': "1x9 stale",
        'smg_servicer_requests_total{instance="gone", outcome="abandoned"}': "0x8 7 stale",
        # It is new to this Prometheus, and its past is not.
        'up{instance="old"}': "_x10 1x20",
        'smg_servicer_requests_total{instance="old", outcome="abandoned"}': "_x10 900x20",
    }
    values = [(failures_within("1h"), "10m", 3 + 1 + 2 + 7)]
    check_with_promtool(tmp_path, objects, "", {"series": series, "firing": {}, "values": values})


def test_without_a_router_the_replicas_own_outcomes_count(tmp_path):
    series = {'up{instance="a"}': "1x20"} | {
        f'smg_servicer_requests_total{{instance="a", outcome="{outcome}"}}': f"0 {10**power}x19"
        for power, outcome in enumerate(OUTCOMES)
    }
    harms = sum(10 ** OUTCOMES.index(each) for each in ("failed", "refused", "abandoned"))
    case = {"series": series, "firing": {}, "values": [(failures_within("1h"), "5m", harms)]}
    check_with_promtool(tmp_path, render(monitoring={"alerts": {"enabled": True}}), "", case)


def test_the_chart_knows_the_servers_edges_and_can_set_others():
    values = {"model": "m", "monitoring": {"objectives": {"firstTokenSeconds": 7}}}
    refusal = helm("template", "x", CHART, values=values).stderr
    known = re.search(r"one of (.*)\. monitoring", refusal)[1].split(", ")
    assert tuple(map(float, known)) == Settings().latency_buckets
    objects = render(monitoring=values["monitoring"] | {"latencyBuckets": [0.5, 7, 1000000]})
    assert settings_of(*pod_templates(objects)).latency_buckets == (0.5, 7, 1e6)


def test_an_autoscaled_release_always_has_a_target_to_miss():
    values = {"monitoring": {"alerts": {"enabled": True}}, "autoscaling": {"enabled": True}}
    rule = alert_rules(render(replicas=0, **values))["SmgServicerTargetMissing"]
    assert rule == alert_rules(with_alerts())["SmgServicerTargetMissing"]


def test_every_alert_links_to_its_section_of_the_runbook():
    headings = re.findall(r"^## (Smg\w+)$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    rules = alert_rules(with_alerts(runbookUrl="/wiki/runbook"))
    links = {name: rule["annotations"]["runbook_url"] for name, rule in rules.items()}
    assert links == {heading: f"/wiki/runbook#{heading.lower()}" for heading in headings}


def test_a_disabled_alert_is_left_out(objects):
    left = alert_rules(with_alerts(disabled=["SmgServicerErrorRate"]))
    assert set(alert_rules(objects)) - set(left) == {"SmgServicerErrorRate"}
