"""What a kubelet makes of a pod template, for a plain process on this machine."""

import argparse
import os
import re
import sys
from pathlib import Path

from smg_grpc_servicer.cli.serve_settings import parse_settings
from tests.chart.helm import container_of
from tests.scripted.server import ScriptedServer
from tests.support.server import Server, free_ports


def loopback_values():
    """The values that keep a rendered server on this machine's loopback and CPU."""
    first = free_ports()
    # The default rendezvous port is among the free ones, and the chart refuses a port twice.
    ports = {"grpc": first, "metrics": first + 1, "health": first + 2, "rendezvous": 19000}
    return {"host": "127.0.0.1", "ports": ports, "gpu": {"count": 0}}


def with_path(environment):
    """This environment's programs stand for the image's."""
    return {**environment, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def port_named(template, name):
    [port] = [port for port in container_of(template)["ports"] if port["name"] == name]
    return port["containerPort"]


def settings_of(template, node_rank=0):
    command, environment = resolve(template, lambda name, key: f"{name}/{key}", node_rank)
    assert command[:2] == ["smg-servicer", "serve"]
    return parse_settings(argparse.ArgumentParser(allow_abbrev=False), command[2:], environment)


def resolve(template, secret_value, node_rank=0):
    """The command line and environment. `secret_value` takes a Secret's name and a key."""
    container, environment = container_of(template), {}
    # What a LeaderWorkerSet's controller adds to its pods.
    fields = {"metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']": str(node_rank)}
    fields["spec.nodeName"] = "node-a"
    injected = {"LWS_LEADER_ADDRESS": "127.0.0.1"}
    for variable in container["env"]:
        match variable:
            case {"value": value}:
                pass
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                value = secret_value(name, key)
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                value = fields[path]
            case _:
                raise AssertionError(f"cannot resolve {variable}")
        environment[variable["name"]] = value
    command = [
        re.sub(r"\$\((\w+)\)", lambda found: (injected | environment)[found[1]], word)
        for word in (*container["command"], *container["args"])
    ]
    return command, environment


class Probed:
    """For a server that has a `template`."""

    def probe(self, kind):
        """True or False for an answer, and None if there is none in time."""
        probe = container_of(self.template)[f"{kind}Probe"]
        assert probe["timeoutSeconds"] == 1, "check() allows 1 s"
        return self.check(probe["grpc"]["service"], f"127.0.0.1:{probe['grpc']['port']}")

    def passing(self):
        """The probes that pass. The others must say NOT_SERVING, and not merely time out."""
        answers = {kind: self.probe(kind) for kind in ("startup", "readiness", "liveness")}
        assert None not in answers.values(), f"{answers}\n{self.log[-3000:]}"
        return {kind for kind, answer in answers.items() if answer}


def with_volumes(directory, template, secrets=None, node_rank=0):
    """As `resolve`. Volumes become folders, but for the machine's own /dev/shm and /tmp."""
    command, environment = resolve(template, lambda name, key: secrets[name][key], node_rank)
    folders = _make_volumes(directory, template, secrets)

    def moved(text):
        for mount, folder in folders.items():
            text = re.sub(f"(?:^|(?<==)){mount}(?=/|$)", str(folder), text)
        return text

    environment = {name: moved(value) for name, value in environment.items()}
    return list(map(moved, command)), with_path(environment)


def _make_volumes(directory, template, secrets):
    volumes = {volume["name"]: volume for volume in template["spec"]["volumes"]}
    folders = {}
    for mount in container_of(template)["volumeMounts"]:
        if mount["mountPath"] in ("/dev/shm", "/tmp"):
            continue
        folder = folders[mount["mountPath"]] = directory / mount["name"]
        folder.mkdir(exist_ok=True)
        if secret := volumes[mount["name"]].get("secret"):
            paths = {item["key"]: item["path"] for item in secret.get("items", ())}
            for key, content in secrets[secret["secretName"]].items():
                (folder / paths.get(key, key)).write_text(content)
    return folders


class Container(Probed, Server):
    def __init__(self, directory, template, secrets=None, node_rank=0):
        self.template = template
        command, environment = with_volumes(directory, template, secrets, node_rank)
        # The harness counts from the serving port, which a follower does not declare.
        port = port_named(template, "metrics") - 1
        super().__init__(directory, command=command, env=environment, port=port)


class ScriptedContainer(Probed, ScriptedServer):
    """The rendered command, with a scripted scheduler in place of SGLang and its flags."""

    def __init__(self, directory, template, *flags, **options):
        self.template = template
        command, environment = resolve(template, lambda name, key: key)
        sglangs = ("--model-path=", "--served-model-name=", "--tp-size=", "--disaggregation-")
        sglangs += ("--enable-trace",)
        command = [word for word in command if not word.startswith(sglangs)]
        environment |= dict.fromkeys(("HOME", "SMG_SERVICER_CACHE_DIR"), str(directory))
        options |= {"env": with_path(environment), "command": command}
        super().__init__(directory, *flags, port=port_named(template, "grpc"), **options)
