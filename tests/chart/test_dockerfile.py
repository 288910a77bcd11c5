"""The Dockerfile is linted, and its steps are replayed in folders and a clean venv."""

import json
import os
import re
import shutil
import signal
import stat
import sys
import zipfile
from pathlib import Path

import pytest

from smg_grpc_servicer import __version__
from tests.chart.helm import pod_templates, render
from tests.chart.tools import attempt, program, run
from tests.scripted.server import ScriptedServer
from tests.support.calls import completes
from tests.support.namespaces import AS_PID_1, needs_unshare
from tests.support.relay import Relay
from tests.support.server import ROOT
from tests.support.waiting import wait_until

DOCKERFILE = ROOT / "Dockerfile"


def instructions(target=None):
    """Those that build a target, which by default is the last stage."""
    stages = DOCKERFILE.read_text().replace("\\\n", " ").split("\nFROM ")
    wheel, chosen = (
        next(each for each in stages if each.split("\n")[0].endswith(ending))
        for ending in (" AS wheel", f" AS {target}" if target else stages[-1].split("\n")[0])
    )
    lines = f"FROM {wheel}\nFROM {chosen}".splitlines()
    return [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]


def last(keyword, target=None):
    return [rest for name, rest in instructions(target) if name == keyword][-1]


def lint(path):
    return json.loads(attempt(program("dockerfile-utils"), "lint", "--json", path).stdout)


class Image:
    """A venv stands for the base image, and a folder for its root."""

    def __init__(self, root):
        self.root = root
        run(sys.executable, "-m", "venv", root / "venv")
        [self.packages] = root.glob("venv/lib/*/site-packages")
        self.env = {**os.environ, "PATH": f"{root}/venv/bin:{os.environ['PATH']}"}
        # As for the image's user, so that bytecode comes from the build alone.
        self.env["PYTHONDONTWRITEBYTECODE"] = "1"

    def install_namesake(self):
        """Another distribution with our name and version, and a module that we lack."""
        info = f"smg_grpc_servicer-{__version__}.dist-info"
        files = {
            "smg_grpc_servicer/namesake.py": "",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: smg-grpc-servicer\n"
            f"Version: {__version__}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in files)
        path = self.root / f"smg_grpc_servicer-{__version__}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            for name, content in files.items():
                wheel.writestr(name, content)
        run("python3", "-m", "pip", "install", path, env=self.env)
        assert (self.packages / "smg_grpc_servicer" / "namesake.py").exists()

    def install_without_bytecode(self):
        """As in the base: an editable SGLang, and a package with a file that does not compile."""
        self.checkout = self.root / "workspace"
        files = {
            self.checkout / "sglang" / "__init__.py": "",
            self.checkout / "sglang" / "srt" / "server_args.py": "",
            self.packages / "sglang.pth": f"{self.checkout}\n",
            self.packages / "dependency" / "ancient.py": "print 'Python 2'",
            self.packages / "dependency" / "inner" / "module.py": "",
        }
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)

    def replay(self, target=None):
        """Both stages share the root, so a COPY between them has nothing to do."""
        rules = (ROOT / ".dockerignore").read_text().splitlines()
        in_context = {rule[1:] for rule in rules if rule.startswith("!")}
        workdir = self.root
        for keyword, rest in instructions(target):
            if keyword == "WORKDIR":
                workdir = self.root / rest.lstrip("/")
                workdir.mkdir(exist_ok=True)
            elif keyword == "COPY" and not rest.startswith("--from"):
                *sources, destination = rest.split()
                assert set(sources) <= in_context, ".dockerignore hides a source"
                for source in sources:
                    copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
                    copy(ROOT / source, workdir / destination)
            # useradd would change this machine.
            elif keyword == "RUN" and not rest.startswith("useradd"):
                command = rest.replace("/wheels", f"{self.root}/wheels")
                run("sh", "-c", command, cwd=workdir, env=self.env)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    image = Image(tmp_path_factory.mktemp("image"))
    image.install_namesake()
    image.install_without_bytecode()
    (image.packages / "flashinfer_cubin" / "cubins" / "kernels").mkdir(parents=True)
    image.replay()
    return image


def test_the_linter_finds_nothing_but_would_find_a_mistake(tmp_path):
    assert lint(DOCKERFILE) == []
    broken = tmp_path / "Dockerfile"
    broken.write_text(DOCKERFILE.read_text().replace("--start-period", "--start-time"))
    assert lint(broken)


def test_the_image_and_the_chart_agree_on_the_user():
    context = pod_templates(render())[0]["spec"]["securityContext"]
    assert last("USER") == f"{context['runAsUser']}:{context['runAsGroup']}"
    assert f"useradd --uid {context['runAsUser']} " in DOCKERFILE.read_text()


def test_our_package_replaces_its_namesake_whole(image):
    def modules(folder):
        return {path.relative_to(folder) for path in Path(folder).rglob("*.py")}

    installed = modules(image.packages / "smg_grpc_servicer")
    assert installed == modules(image.root / "src" / "smg_grpc_servicer")
    assert Path("sglang/server.py") in installed
    assert (image.packages / "opentelemetry" / "sdk").is_dir()
    assert "No broken requirements" in run("python3", "-m", "pip", "check", env=image.env)


def test_every_module_has_bytecode_that_python_takes(image):
    modules = ("sglang.srt.server_args", "dependency.inner.module", "smg_grpc_servicer.settings")
    program = f"import {', '.join(modules)}, grpc"
    log = attempt("python3", "-v", "-c", program, env=image.env, cwd=image.root).stderr
    loaded = re.findall(rf"^# code object from '?({image.root}.+?)'?$", log, re.MULTILINE)
    assert [path for path in loaded if not path.endswith(".pyc")] == []
    for module in modules:
        folder, _, name = module.replace(".", "/").rpartition("/")
        assert any(f"/{folder}/__pycache__/{name}." in path for path in loaded), module


def test_any_user_may_add_links_among_flashinfers_kernels_and_nowhere_else(image):
    folders = [path for path in image.packages.rglob("*") if path.is_dir()]
    writable = {folder.name for folder in folders if folder.stat().st_mode & stat.S_IWOTH}
    assert writable == {"cubins", "kernels"}


@needs_unshare
def test_the_entrypoint_serves_passes_the_healthcheck_and_ends_on_sigterm(image, tmp_path):
    # The scripted scheduler is importable from here, and the checkout's package is not.
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    env = {**image.env, "PYTHONPATH": str(tmp_path)}
    options = {"command": [*AS_PID_1, *json.loads(last("ENTRYPOINT"))], "env": env, "cwd": tmp_path}
    healthcheck = json.loads(last("HEALTHCHECK").partition(" CMD ")[2])
    with ScriptedServer(tmp_path, "--host=127.0.0.1", markers=["loading"], **options) as server:
        wait_until(lambda: server.check("liveness"), 60)
        # Inside the container, with nothing to tell it of the --port.
        healthcheck[:0] = ["nsenter", f"--target={server.supervisor().pid}", "--pid", "--mount"]
        assert server.supervisor().cmdline()[0].startswith(str(image.root))
        loading = attempt(*healthcheck, env=image.env)
        assert (loading.returncode, loading.stdout) == (1, "NOT_SERVING\n")
        server.finish_loading()
        server.wait_ready()
        assert run(*healthcheck, env=image.env) == "SERVING\n"
        assert len(server.generate(tokens=4).output_ids) == 4
        server.supervisor().send_signal(signal.SIGTERM)
        assert server.wait_exit() == 0


def test_the_relays_target_relays_without_sglang_or_torch(tmp_path):
    image = Image(tmp_path)
    image.replay("relay")
    assert [each for each in ("sglang", "torch") if (image.packages / each).exists()] == []
    program, command = json.loads(last("ENTRYPOINT", "relay"))
    assert command == "relay"
    with (
        ScriptedServer(tmp_path, shift=0) as server,
        Relay(tmp_path, [server], command=[tmp_path / "venv" / "bin" / program]) as relay,
    ):
        assert completes(relay.wait_ready(1).stream())[0].completion_tokens == 4
        assert {each.cmdline()[0].startswith(str(tmp_path)) for each in relay.family()} == {True}
