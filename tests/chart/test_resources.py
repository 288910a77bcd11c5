"""What a pod asks of its node: cores, memory, GPUs, and room beside a drain."""

import pytest

from tests.chart.helm import (
    ROUTER,
    container_of,
    one,
    pod_templates,
    render,
    router_template,
    selects,
)
from tests.chart.test_cluster import assert_accepted


@pytest.mark.parametrize(
    ("values", "cpu", "memory", "shm"),
    [
        ({}, 3, "10Gi", "4Gi"),
        ({"gpu": {"count": 8}}, 17, "66Gi", "32Gi"),
        ({"gpu": {"count": 0}, "shm": {"size": "100Mi"}}, 3, "7Gi", "100Mi"),
        (
            {"shm": {"size": "1Ti"}, "resources": {"requests": {"cpu": "500m"}}},
            "500m",
            "1030Gi",
            "1Ti",
        ),
        ({"resources": {"limits": {"cpu": "2500m", "memory": "9G"}}}, "2500m", "9G", "4Gi"),
        ({"resources": {"limits": {"cpu": 64, "memory": 2**40}}}, 3, "10Gi", "4Gi"),
    ],
)
def test_requests_follow_the_gpus_and_stay_within_the_limits(cluster, values, cpu, memory, shm):
    objects = render(**values)
    [template] = pod_templates(objects)
    assert container_of(template)["resources"]["requests"] == {"cpu": cpu, "memory": memory}
    assert template["spec"]["volumes"][0]["emptyDir"]["sizeLimit"] == shm
    assert_accepted(cluster, objects)


@pytest.mark.parametrize(
    ("values", "visible"),
    [
        ({"gpu": {"count": 0}}, ["void"]),
        ({}, []),
        ({"gpu": {"count": 0}, "resources": {"limits": {"nvidia.com/mig-1g.5gb": 1}}}, []),
        (
            {"gpu": {"count": 0}, "extraEnv": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "0"}]},
            ["0"],
        ),
    ],
)
def test_a_pod_that_was_given_no_gpu_sees_none(values, visible):
    variables = container_of(*pod_templates(render(**values)))["env"]
    assert [v["value"] for v in variables if v["name"] == "NVIDIA_VISIBLE_DEVICES"] == visible


def test_a_nodes_drain_leaves_a_router():
    objects = render(router={"enabled": True})
    budget = one(objects, "PodDisruptionBudget", ROUTER)["spec"]
    assert one(objects, "Deployment", ROUTER)["spec"]["replicas"] > budget["maxUnavailable"] > 0
    [spread] = router_template(objects)["spec"]["topologySpreadConstraints"]
    assert spread["topologyKey"] == "kubernetes.io/hostname"
    assert selects(spread["labelSelector"]["matchLabels"], router_template(objects))
