"""Who may reach which port, by the rules of Kubernetes applied to the rendered policies."""

import pytest

from tests.chart.helm import (
    NAMESPACE,
    example,
    one,
    pod_templates,
    render,
    router_template,
    selects,
)

GRPC, METRICS, HEALTH, RENDEZVOUS, RANDOM = SERVER_PORTS = (30000, 30001, 30002, 20000, 41234)
HTTP, ROUTER_METRICS, ROUTER_HEALTH = ROUTER_PORTS = (8000, 29000, 29001)
STRANGER = {"metadata": {"labels": {"app": "stranger"}}}
GUARDED = {"networkPolicy": {"enabled": True}}


def tcp_ports(rule):
    return [each["port"] for each in rule["ports"] if each.get("protocol", "TCP") == "TCP"]


def reached(objects, target, source, namespace=NAMESPACE, ports=SERVER_PORTS):
    def is_source(peer):
        own = {"kubernetes.io/metadata.name": NAMESPACE}
        wanted = peer.get("namespaceSelector", {"matchLabels": own}).get("matchLabels", {})
        in_namespace = wanted.items() <= {"kubernetes.io/metadata.name": namespace}.items()
        return in_namespace and selects(peer.get("podSelector", {}).get("matchLabels", {}), source)

    specs = [each["spec"] for each in objects if each["kind"] == "NetworkPolicy"]
    specs = [spec for spec in specs if selects(spec["podSelector"]["matchLabels"], target)]
    if not specs:
        return set(ports)
    # In a rule, a list that is missing or empty matches everything.
    return {
        port
        for port in ports
        for spec in specs
        for rule in spec["ingress"]
        if not rule.get("ports") or port in tcp_ports(rule)
        if not rule.get("from") or any(map(is_source, rule["from"]))
    }


@pytest.mark.parametrize("namespace", [NAMESPACE, "other"])
def test_by_default_sglangs_ports_are_closed_and_only_the_router_is_served(namespace):
    plain, routed, other = (
        render(name, router={"enabled": enabled})
        for name, enabled in (("x", False), ("x", True), ("other", True))
    )
    assert reached(plain, *pod_templates(plain), STRANGER, namespace) == {GRPC, METRICS, HEALTH}
    [server], router = pod_templates(routed), router_template(routed)
    for source in (STRANGER, server, router_template(other)):
        assert reached(routed, server, source, namespace) == {METRICS, HEALTH}
    assert (GRPC in reached(routed, server, router, namespace)) == (namespace == NAMESPACE)
    assert reached(routed, router, STRANGER, namespace, ROUTER_PORTS) == set(ROUTER_PORTS)


def test_by_default_the_ports_that_sidecars_declare_are_open():
    def container(name, **port):
        return {"name": name, "ports": [port], "restartPolicy": "Always"}

    sidecars = [container("a", containerPort=1), container("b", containerPort=2, protocol="UDP")]
    first = [container("c", containerPort=3), {"name": "d"}]
    objects = render(nodes=2, router={"enabled": True}, sidecars=sidecars, initContainers=first)
    for target in pod_templates(objects):
        assert reached(objects, target, STRANGER, "other", (1, 2, 3, 4)) == {1, 3}
    rules = one(objects, "NetworkPolicy")["spec"]["ingress"]
    assert any({"port": 2, "protocol": "UDP"} in rule.get("ports", []) for rule in rules)


@pytest.mark.parametrize("enabled", [False, True])
def test_direct_clients_reach_the_serving_port_beside_the_router(enabled):
    namespace = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "apps"}}}
    policy = {"enabled": enabled, "directClients": [namespace]}
    objects = render(router={"enabled": True}, networkPolicy=policy)
    [server] = pod_templates(objects)
    assert reached(objects, server, STRANGER, "apps") - {METRICS, HEALTH} == {GRPC}
    assert GRPC in reached(objects, server, router_template(objects))
    assert GRPC not in reached(objects, server, STRANGER)


def test_it_opens_one_port_to_the_namespace_and_one_to_scrapers():
    objects = render(**GUARDED)
    [server] = pod_templates(objects)
    assert reached(objects, server, STRANGER) == reached(objects, server, server) == {GRPC}
    assert reached(objects, server, STRANGER, "monitoring") == {METRICS}
    assert reached(objects, server, STRANGER, "other") == set()


def test_an_empty_list_admits_nobody():
    nobody = {"enabled": True, "clients": [], "scrapers": []}
    objects = render(networkPolicy=nobody)
    routed = render(networkPolicy=nobody, router={"enabled": True})
    for namespace in (NAMESPACE, "monitoring"):
        assert reached(objects, *pod_templates(objects), STRANGER, namespace) == set()
        assert reached(routed, router_template(routed), STRANGER, namespace, ROUTER_PORTS) == set()


def test_the_router_is_the_one_caller_and_clients_reach_only_its_api():
    objects, other = (render(name, **example("production")) for name in ("x", "other"))
    [server], router = pod_templates(objects), router_template(objects)
    assert reached(objects, server, router) == {GRPC}
    for source in (STRANGER, server, router_template(other)):
        assert reached(objects, server, source) == set()
    assert reached(objects, router, STRANGER, ports=ROUTER_PORTS) == {HTTP}
    assert reached(objects, router, STRANGER, "monitoring", ROUTER_PORTS) == {ROUTER_METRICS}
    assert reached(objects, router, STRANGER, "other", ROUTER_PORTS) == set()


@pytest.mark.parametrize(
    ("values", "public"),
    [({"networkPolicy": {}}, {METRICS, HEALTH}), ({}, set())],
    ids=["default", "on"],
)
def test_a_pair_admits_its_other_side_and_its_router(values, public):
    prefill, decode = (render(name, **example(name) | values) for name in ("prefill", "decode"))
    for own, other in ((prefill, decode), (decode, prefill)):
        [server] = pod_templates(own)
        assert reached(own, server, *pod_templates(other)) == set(SERVER_PORTS)
        assert reached(own, server, router_template(decode)) == {GRPC, *public}
        assert reached(own, server, *pod_templates(render("third"))) == public


@pytest.mark.parametrize(
    ("values", "public"), [({}, {METRICS, HEALTH}), (GUARDED, {GRPC})], ids=["default", "on"]
)
def test_sglangs_ports_on_several_nodes_are_open_only_to_the_group(values, public):
    objects = render(nodes=2, router={"enabled": not values}, **values)
    group, outsiders = pod_templates(objects), pod_templates(render("other", nodes=2))
    for target in group:
        for source in group:
            assert reached(objects, target, source) == set(SERVER_PORTS)
        for source in (STRANGER, *outsiders):
            assert reached(objects, target, source) == public
        assert RENDEZVOUS not in reached(objects, target, group[0], "other")


@pytest.mark.parametrize("name", ["baseline", "protectGroup"])
@pytest.mark.parametrize("nodes", [1, 2])
def test_one_value_turns_the_default_policy_off(name, nodes):
    objects = render(nodes=nodes, router={"enabled": True}, networkPolicy={name: False})
    assert "NetworkPolicy" not in {each["kind"] for each in objects}


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_side_that_does_not_name_the_other_still_gets_transfers(nodes):
    objects = render(nodes=nodes, disaggregationMode="prefill")
    leader = pod_templates(objects)[0]
    assert RANDOM in reached(objects, leader, *pod_templates(render(disaggregationMode="decode")))
    assert RANDOM not in reached(objects, leader, STRANGER)


def test_peers_reach_every_port_and_an_extra_rule_opens_its_own():
    peers, rule = [{"podSelector": {"matchLabels": {"app": "stranger"}}}], {"port": RANDOM}
    policy = {"enabled": True, "clients": [], "peers": peers, "extraRules": [{"ports": [rule]}]}
    objects = render(networkPolicy=policy, disaggregationMode="decode")
    [server] = pod_templates(objects)
    assert reached(objects, server, STRANGER) == set(SERVER_PORTS)
    assert reached(objects, server, *pod_templates(render("other"))) == {RANDOM}
