"""The rendered recovery values, with a scripted scheduler under a kubelet's probes."""

from tests.chart.helm import pod_templates, render
from tests.chart.kubelet import ScriptedContainer, loopback_values
from tests.chart.prometheus import running_prometheus
from tests.support.calls import failure
from tests.support.server import run_cli
from tests.support.waiting import holds_until, wait_until


def test_an_engine_that_fails_on_its_own_raises_the_alert_on_its_node(tmp_path):
    monitoring = {
        "podMonitor": {"enabled": True},
        "alerts": {"enabled": True},
        "intervalSeconds": 2,
    }
    objects = render(**loopback_values(), monitoring=monitoring)
    with (
        ScriptedContainer(tmp_path, *pod_templates(objects), script={"crashes_above": 100}) as pod,
        running_prometheus(tmp_path, objects) as prometheus,
    ):
        pod.wait_ready()
        wait_until(lambda: prometheus.query("count_over_time(up[1m]) >= 2"), 30)
        assert failure(pod.stream, [1] * 200)[0] == "UNAVAILABLE"
        # The last scrape has to be Prometheus's.
        assert pod.process.wait(30) == 3
        wait_until(lambda: "SmgServicerNodeSuspected" in prometheus.firing())
        assert prometheus.query('ALERTS{alertname="SmgServicerNodeSuspected", node="node-a"}')


def test_without_restarts_a_hang_fails_liveness_and_a_cordon_does_not(tmp_path):
    alerts = {"enabled": True, "stalledSeconds": 1, "outOfRotationSeconds": 0}
    objects = render(
        **loopback_values(),
        health={"stallTimeoutSeconds": 1, "hangTimeoutSeconds": 6},
        recovery={"engineRestarts": 0},
        monitoring={"podMonitor": {"enabled": True}, "alerts": alerts, "intervalSeconds": 1},
    )
    with (
        ScriptedContainer(tmp_path, *pod_templates(objects)) as pod,
        running_prometheus(tmp_path, objects) as prometheus,
    ):
        pod.wait_ready()
        wait_until(lambda: prometheus.query("up == 1"), 30)
        with pod.frozen("scheduler"):
            holds_until(lambda: pod.probe("liveness"), lambda: pod.probe("readiness") is False)
            assert list(wait_until(prometheus.firing)) == ["SmgServicerRankStalled"]
            wait_until(lambda: pod.probe("liveness") is False)
            assert pod.passing() == {"startup"}
            wait_until(lambda: "SmgServicerRankHung" in prometheus.firing())
        wait_until(lambda: pod.passing() == {"startup", "readiness", "liveness"})
        wait_until(lambda: list(prometheus.firing()) == ["SmgServicerRankHung"])

        # As under `kubectl exec`: no arguments, and the container's variables.
        cordon = run_cli("cordon", env=pod.supervisor().environ())
        assert cordon.returncode == 0, cordon.stderr
        wait_until(lambda: pod.passing() == {"startup", "liveness"})
        wait_until(lambda: "SmgServicerOutOfRotation" in prometheus.firing())
