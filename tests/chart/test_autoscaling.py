"""The HPA under Kubernetes' own controller, and KEDA's queries under promtool."""

import json

import pytest

from tests.chart.helm import example, one, pod_templates, render
from tests.chart.kubelet import ScriptedContainer, loopback_values
from tests.chart.metrics_api import serving_metrics
from tests.chart.tools import daemon, program, run
from tests.support.waiting import wait_until

SCALERS = {"hpa": "HorizontalPodAutoscaler", "keda": "ScaledObject"}


def scaling(kind="hpa", **changes):
    return {**example("autoscaling")["autoscaling"], "kind": kind, **changes}


@pytest.mark.parametrize("kind", SCALERS)
@pytest.mark.parametrize(("nodes", "workload"), [(1, "Deployment"), (2, "LeaderWorkerSet")])
def test_one_scaler_owns_the_number_of_replicas(kind, nodes, workload):
    objects = render(nodes=nodes, replicas=3, autoscaling=scaling(kind))
    assert [each["kind"] for each in objects if each["kind"] in SCALERS.values()] == [SCALERS[kind]]
    target = one(objects, workload)
    assert "replicas" not in target["spec"]
    assert one(objects, SCALERS[kind])["spec"]["scaleTargetRef"] == {
        "apiVersion": target["apiVersion"],
        "kind": workload,
        "name": target["metadata"]["name"],
    }


def test_a_target_of_zero_leaves_its_signal_out():
    hpa = one(render(autoscaling=scaling(queuedRequests=0)), SCALERS["hpa"])["spec"]
    assert [each["pods"]["target"]["averageValue"] for each in hpa["metrics"]] == ["0.7"]
    keda = one(render(autoscaling=scaling("keda", kvUsageRatio=0)), SCALERS["keda"])["spec"]
    assert [each["metadata"]["threshold"] for each in keda["triggers"]] == ["4"]


def test_a_queue_adds_replicas_and_an_upgrade_leaves_them(cluster, tmp_path):
    def replicas():
        check_running()
        return cluster.get("deployment", "smg-scaled")["spec"]["replicas"]

    values = {**loopback_values(), "autoscaling": scaling(minReplicas=1, behavior=None)}
    cluster.install("scaled", **values)
    [template] = pod_templates(render("scaled", **values))
    cluster.add_pod(template, "scaled-0", "127.0.0.1")
    controller = [
        *(program("kube-controller-manager"), f"--kubeconfig={cluster.kubeconfig}"),
        *("--controllers=horizontal-pod-autoscaler-controller", "--leader-elect=false"),
        *("--secure-port=0", "--horizontal-pod-autoscaler-sync-period=1s"),
    ]
    with ScriptedContainer(tmp_path, template, ranks=2, script={"max_running": 1}) as pod:
        pod.wait_ready()
        for rank in range(2):
            pod.script(rank, step_time=0.1)
        # Each rank runs one and queues six: three times the target of four for a replica.
        streams = [pod.stream(tokens=10_000, data_parallel_rank=n % 2) for n in range(14)]
        wait_until(lambda: pod.metric("scheduler_queued_requests") == len(streams) - 2)
        with (
            serving_metrics(tmp_path, cluster, {"scaled-0": pod}),
            daemon(tmp_path / "controller.log", *controller) as check_running,
        ):
            wait_until(lambda: replicas() > 1, 60, "the controller to scale up")
            assert replicas() == 3
            status = wait_until(
                lambda: cluster.get("hpa", "smg-scaled")["status"]["currentMetrics"]
            )
            assert [each["type"] for each in status] == ["Pods", "Pods"]
    cluster.install("scaled", "upgrade", **values, podLabels={"changed": "yes"})
    assert cluster.get("deployment", "smg-scaled")["spec"]["replicas"] == 3


def test_replicas_that_were_scaled_by_hand_survive_turning_autoscaling_on(cluster):
    cluster.install("handed", replicas=3)
    cluster.kubectl("scale", "deployment", "smg-handed", "--replicas=4")
    cluster.install("handed", "upgrade", replicas=3, autoscaling=scaling())
    assert cluster.get("deployment", "smg-handed")["spec"]["replicas"] == 4


def test_kedas_queries_add_up_the_releases_replicas(tmp_path):
    triggers = one(render(autoscaling=scaling("keda")), "ScaledObject")["spec"]["triggers"]
    ranks = [("smg-x", "a", 0, 5, 0.5), ("smg-x", "a", 1, 3, 1), ("smg-x", "b", 0, 2, 0.25)]
    series = [
        {
            "series": f'smg_servicer_scheduler_{name}{{job="models/{job}", pod="{pod}", '
            f'dp_rank="{rank}"}}',
            "values": str(value),
        }
        for job, pod, rank, *values in [*ranks, ("other", "c", 0, 100, 1)]
        for name, value in zip(("queued_requests", "kv_usage_ratio"), values, strict=True)
    ]
    cases = [
        {"expr": trigger["metadata"]["query"], "exp_samples": [{"labels": "{}", "value": total}]}
        for trigger, total in zip(triggers, (5 + 3 + 2, 0.75 + 0.25), strict=True)
    ]
    test = {"interval": "15s", "input_series": series, "promql_expr_test": cases}
    (tmp_path / "test.yaml").write_text(json.dumps({"tests": [test]}))
    assert "SUCCESS" in run(program("promtool"), "test", "rules", tmp_path / "test.yaml")
    assert {trigger["metricType"] for trigger in triggers} == {"AverageValue"}


def test_keda_holds_still_without_data_and_gets_its_credentials():
    keda = {"metadata": {"authModes": "bearer"}, "authenticationRef": {"name": "prometheus"}}
    values = scaling("keda", keda={**keda, "serverAddress": "http://prometheus:9090"})
    spec = one(render(autoscaling=values), "ScaledObject")["spec"]
    assert (spec["minReplicaCount"], spec["maxReplicaCount"], len(spec["triggers"])) == (2, 8, 2)
    for trigger in spec["triggers"]:
        assert trigger["authenticationRef"] == keda["authenticationRef"]
        assert trigger["metadata"]["authModes"] == "bearer"
        assert trigger["metadata"]["ignoreNullValues"] == "false"
