"""What an operator adds to the pods and the release, and the chart inside a parent."""

import json
import shutil

import pytest

from tests.chart.helm import (
    CHART,
    container_of,
    example,
    one,
    pod_templates,
    render,
    render_chart,
    router_template,
    selects,
)

EVERYTHING = {
    **example("autoscaling"),
    **example("production"),
    "cache": {"claim": {"size": "1Gi", "accessMode": "ReadWriteMany"}},
}


def test_added_containers_are_in_every_pod_and_the_server_stays_first():
    first, beside = [{"name": "fetch", "image": "a"}], [{"name": "logs", "image": "b"}]
    for template in pod_templates(render(nodes=2, initContainers=first, sidecars=beside)):
        assert template["spec"]["initContainers"] == first
        assert template["spec"]["containers"][1:] == beside
        assert container_of(template)["name"] == "servicer"


def test_a_rollout_waits_for_min_ready_seconds_and_has_time_to():
    plain, patient = (one(render(minReadySeconds=n), "Deployment")["spec"] for n in (0, 900))
    assert patient["minReadySeconds"] == 900
    assert patient["progressDeadlineSeconds"] == plain["progressDeadlineSeconds"] + 900


def test_common_labels_are_on_every_object_and_pod_and_in_no_selector():
    objects = render(**EVERYTHING, commonLabels={"team": "a"}, podLabels={"tier": "b"})
    for each in (*objects, *pod_templates(objects), router_template(objects)):
        assert each["metadata"]["labels"]["team"] == "a"
        assert "team" not in json.dumps(each.get("spec", {}).get("selector"))
    assert "tier" not in json.dumps([each["metadata"] for each in objects])


def test_an_override_replaces_the_releases_name_everywhere():
    objects = render("original", **EVERYTHING, fullnameOverride="chat")
    names = {each["metadata"]["name"] for each in objects}
    assert names == {"chat", "chat-router", "chat-cache", "chat-dashboard"}
    assert "original" not in json.dumps(objects)


def test_claimed_gpus_are_counted_but_not_asked_of_the_device_plugin():
    claims = [{"name": name, "resourceClaimTemplateName": name} for name in ("gpus", "nic")]
    values = {"resourceClaims": claims, "gpu": {"count": 4, "claim": "gpus"}}
    [template] = pod_templates(render(**values))
    container = container_of(template)
    assert template["spec"]["resourceClaims"] == claims
    assert container["resources"]["claims"] == [{"name": "gpus"}, {"name": "nic"}]
    assert "limits" not in container["resources"]
    assert {"--tp-size=4", "--device=cuda"} <= set(container["args"])
    [picky] = pod_templates(render(**values, resources={"claims": [{"name": "gpus"}]}))
    assert container_of(picky)["resources"]["claims"] == [{"name": "gpus"}]


@pytest.mark.parametrize(
    ("cache", "source", "made"),
    [
        ({}, {"emptyDir": {}}, []),
        ({"existingClaim": "mine"}, {"persistentVolumeClaim": {"claimName": "mine"}}, []),
        ({"hostPath": "/nvme"}, {"hostPath": {"path": "/nvme", "type": "Directory"}}, []),
        (
            {"claim": {"size": "9Gi"}},
            {"persistentVolumeClaim": {"claimName": "smg-x-cache"}},
            [("smg-x-cache", "9Gi")],
        ),
    ],
)
def test_the_cache_is_the_chosen_volume(cache, source, made):
    objects = render(cache=cache)
    assert {"name": "cache", **source} in pod_templates(objects)[0]["spec"]["volumes"]
    assert made == [
        (each["metadata"]["name"], each["spec"]["resources"]["requests"]["storage"])
        for each in objects
        if each["kind"] == "PersistentVolumeClaim"
    ]


def test_an_extra_object_is_a_template_only_if_it_is_text():
    literal = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "literal"}}
    literal["data"] = {"summary": "{{ $labels.pod }}"}
    text = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: {{ .Release.Name }}-extra}"
    added = [each for each in render(extraObjects=[literal, text]) if each["kind"] == "ConfigMap"]
    assert added[0] == literal
    assert added[1]["metadata"] == {"name": "x-extra"}


def test_a_parent_can_hold_a_pair_and_turn_a_copy_off(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts" / CHART.name)
    sides = ("prefill", "decode")
    dependencies = [
        {"name": CHART.name, "version": "*", "alias": alias, "condition": f"{alias}.enabled"}
        for alias in (*sides, "spare")
    ]
    parent = {"apiVersion": "v2", "name": "parent", "version": "1.0.0"}
    (tmp_path / "Chart.yaml").write_text(json.dumps({**parent, "dependencies": dependencies}))
    values = {side: {**example(side), "fullnameOverride": side} for side in sides}
    objects = render_chart(tmp_path, "x", {**values, "spare": {"enabled": False}})
    specs = {o["metadata"]["name"]: o["spec"] for o in objects if o["kind"] == "Deployment"}
    assert set(specs) == {"prefill", "decode", "decode-router"}
    for name, spec in specs.items():
        labels = spec["selector"]["matchLabels"]
        assert [other for other in specs if selects(labels, specs[other]["template"])] == [name]
