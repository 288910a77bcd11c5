"""The recipe for RDMA, as a container runtime would start it."""

import os
import subprocess
import sys

import pytest

from tests.chart.helm import container_of, example, pod_templates, render
from tests.chart.tools import attempt

# The imports come first, since this machine's Python may be for root alone.
PROGRAM = """
import ctypes, mmap, os, pathlib, sys
from smg_grpc_servicer.supervisor.locked_memory import allow_locked_memory
os.chdir(sys.argv[1])
os.setuid(int(sys.argv[2]))
allow_locked_memory(pathlib.Path())
memory = (ctypes.c_char * (64 << 20)).from_buffer(mmap.mmap(-1, 64 << 20))
sys.exit(ctypes.CDLL(None).mlock(memory, ctypes.c_size_t(len(memory))))
"""


def locks_memory(values, devices):
    [template] = pod_templates(render(**values))
    added = container_of(template)["securityContext"]["capabilities"].get("add", [])
    capabilities = ",".join(["-all", "+setuid", *(f"+{name.lower()}" for name in added)])
    result = attempt(
        *("prlimit", f"--memlock={1 << 16}", "setpriv", f"--bounding-set={capabilities}"),
        *(sys.executable, "-c", PROGRAM, devices, template["spec"]["securityContext"]["runAsUser"]),
    )
    assert "Traceback" not in result.stderr
    return result.returncode == 0, "fall back to TCP" in result.stderr


@pytest.mark.skipif(
    os.geteuid() != 0 or subprocess.call(["setpriv", "--inh-caps=+ipc_lock", "true"]) != 0,
    reason="needs root with IPC_LOCK",
)
def test_the_recipe_can_lock_memory_and_the_capability_alone_gets_a_warning(tmp_path):
    alone = {"securityContext": example("rdma")["securityContext"]}
    tmp_path.chmod(0o755)
    assert locks_memory(alone, tmp_path) == (False, False)
    (tmp_path / "uverbs0").touch()
    assert locks_memory(alone, tmp_path) == (False, True)
    assert locks_memory(example("rdma"), tmp_path) == (True, False)


def test_the_recipe_is_refused_only_for_its_security_level(cluster):
    objects = render(**example("rdma"))
    result = cluster.dry_run(objects)
    assert result.stdout.count("created (server dry run)") == len(objects)
    assert "IPC_LOCK" in result.stderr
