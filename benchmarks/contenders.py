"""Starts our server and the baselines, each from a virtual environment of its own."""

import contextlib
import shutil
import subprocess
import sys
import time
from pathlib import Path

import grpc
import psutil
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.models import CPU_FLAGS, tiny_gpt2
from tests.support.server import CLI, ROOT, Server
from tests.support.waiting import wait_until

UV = ROOT / ".tools" / "uv" / "bin" / "uv"

OURS = "ours"
OURS_NEWEST = "ours, SGLang 1.0.1"
PYTHON = "incumbent, Python"
RUST = "incumbent, Rust"
FLOOR = "bare grpc.aio"
OFFLINE = "SGLang's offline Engine"
HTTP = "SGLang's HTTP server"

# The incumbent does not run on 1.0.1, and its Rust mode runs only in this combination.
_ENVIRONMENTS = {
    OURS: ("ours", "0.5.23"),
    PYTHON: ("incumbent-python", "0.5.23", "smg-grpc-servicer==0.14.1"),
    RUST: ("incumbent-rust", "0.5.21", "smg-grpc-servicer==0.14.0", "smg==1.13.0"),
}


def bin_of(contender):
    name, *specification = _ENVIRONMENTS[contender]
    directory = ROOT / ".tools" / "bench" / name
    recipe = ROOT / "scripts" / "make_env.py"
    built_for = f"{specification}\n{recipe.read_text()}"
    if contender == OURS:
        # An editable install follows this checkout's code, but not its requirements or commands.
        built_for += f"{ROOT}\n{(ROOT / 'pyproject.toml').read_text()}"
    stamp = directory / "complete"
    if not stamp.exists() or stamp.read_text() != built_for:
        shutil.rmtree(directory, ignore_errors=True)
        subprocess.run([sys.executable, recipe, directory, *specification], check=True)
        stamp.write_text(built_for)
    return directory / "bin"


def is_scheduler(process):
    return process.name().startswith("sglang::sched")


def load_files_of(processes):
    """SGLang leaves these behind."""
    paths = {each.path for process in processes for each in process.memory_maps()}
    return [Path(path) for path in paths if path.startswith("/dev/shm/sglang_loads_")]


class Contender(Server):
    def __exit__(self, *exception):
        # The baselines do not all end their children, or remove their files.
        family = self.family() if self.process.poll() is None else []
        files = load_files_of(family)
        with contextlib.suppress(subprocess.TimeoutExpired):
            super().__exit__(*exception)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for path in files:
            path.unlink(missing_ok=True)

    def front_end(self):
        return [process for process in self.family() if not is_scheduler(process)]

    def is_healthy(self):
        assert self.process.poll() is None, self.log[-4000:]
        with contextlib.suppress(grpc.RpcError):
            return self.stub.HealthCheck(pb.HealthCheckRequest(), timeout=30).healthy


def launch(name, directory, *flags, env=None, warms=False):
    """With the overlap scheduler. Neither side runs its own warm-up, since they differ."""
    flags, env = (*CPU_FLAGS, *flags), dict(env or {})
    flags += () if warms else ("--skip-server-warmup",)
    if name == FLOOR:
        command, flags = (sys.executable, ROOT / "benchmarks" / "floor.py"), ()
    elif name in (OURS, OURS_NEWEST):
        command = (
            (*CLI, "serve") if name == OURS_NEWEST else (bin_of(name) / "smg-servicer", "serve")
        )
        flags = ("--engine-restarts", 9, "--standby", "off", *flags)
    else:
        command = (bin_of(name) / "python", "-m", "sglang.launch_server", "--smg-grpc-mode")
        env["SMG_SGLANG_SERVICER_WARMUP"] = "off"
        env |= {"SMG_SGLANG_SERVICER_IMPL": "rust"} if name == RUST else {}
    # Not from the checkout, where the incumbent's import would find our package.
    return Contender(directory, *flags, command=command, env=env, cwd=directory)


@contextlib.contextmanager
def running(name, directory, *flags, **options):
    print(f"starting: {name}", flush=True)
    with launch(name, directory, *flags, **options) as server:
        yield wait_healthy(server, name)


def wait_healthy(server, name):
    wait_until(server.is_healthy, 400, f"{name} to start")
    server.seconds_to_ready = time.monotonic() - server.started_at
    return server


def in_turns(contenders, rounds, title):
    """Each contender once a round, in alternating order."""
    for number in range(rounds):
        print(f"{title}: round {number + 1} of {rounds}", flush=True)
        yield from list(contenders)[:: -1 if number % 2 else 1]


def tiny_model():
    return ("--model-path", tiny_gpt2(), "--max-total-tokens", 32768)
