"""Each alert under `promtool test rules`, and its link to the runbook."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.chart.helm import NAMESPACE, alert_rules, render
from tests.chart.prometheus import write_rules
from tests.chart.tools import program, run
from tests.support.server import ROOT

# As text throughout: to promtool, 0x60 is a run of zeros and not a number.
CASES = yaml.load(Path(__file__).with_name("alert_cases.yaml").read_text(), yaml.BaseLoader)
JOB = "models/smg-x"


def with_alerts(replicas=1, **alerts):
    return render(replicas=replicas, monitoring={"alerts": {"enabled": True, **alerts}})


@pytest.fixture(scope="module")
def objects():
    return with_alerts()


def check_with_promtool(directory, objects, name, case):
    def expected(alert):
        labels = {"job": JOB, "namespace": NAMESPACE, **alert}
        link = f"docs/runbook.md#{name.lower()}"
        annotations = {"summary": labels.pop("summary"), "runbook_url": link}
        return {"exp_labels": labels, "exp_annotations": annotations}

    test = {
        "interval": "15s",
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
    rules, path = str(write_rules(directory, objects)), directory / "test.yaml"
    path.write_text(
        json.dumps({"rule_files": [rules], "evaluation_interval": "15s", "tests": [test]})
    )
    assert "SUCCESS" in run(program("promtool"), "test", "rules", path)


@pytest.mark.parametrize(
    ("name", "case"),
    [pytest.param(name, case, id=name) for name, cases in CASES.items() for case in cases],
)
def test_an_alert_fires_when_it_should_and_only_then(tmp_path, objects, name, case):
    check_with_promtool(tmp_path, objects, name, case)


def test_every_alert_is_seen_both_firing_and_quiet(objects):
    assert set(CASES) == set(alert_rules(objects))
    for name, cases in CASES.items():
        outcomes = {bool(alerts) for case in cases for alerts in case["firing"].values()}
        assert outcomes == {True, False}, name


def test_a_release_of_no_replicas_misses_no_target(tmp_path):
    case = {"series": {}, "firing": {"30m": []}}
    check_with_promtool(tmp_path, with_alerts(replicas=0), "SmgServicerTargetMissing", case)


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
