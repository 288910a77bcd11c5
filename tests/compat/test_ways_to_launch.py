"""SGLang 0.5.x, SGLang's own commands, and installs made outside the checkout."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.ipc import calls
from tests.support.calls import completes, failure
from tests.support.models import (
    CPU_FLAGS,
    encode,
    greedy_reference,
    lively_gpt2,
    reference_model,
    retrained,
)
from tests.support.readers import Reader
from tests.support.server import ROOT, Server, nothing_left_of
from tests.support.steering import PROMPT, check_a_pause, check_an_update
from tests.support.waiting import holds_until, wait_until

UV = ROOT / ".tools" / "uv" / "bin" / "uv"


def uv(*arguments):
    subprocess.run([UV, "--quiet", *arguments], check=True)


def committed_copy(folder):
    """A repository whose one commit is the working tree, as an install from git takes commits."""
    git = ("git", "--git-dir", folder / ".git", "--work-tree", ROOT)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    for words in (
        ("add", "pyproject.toml", "README.md", "LICENSE", "smg_grpc_servicer"),
        (*author, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message", "Copy"),
    ):
        subprocess.run([*git, *words], cwd=ROOT, check=True)
    return folder


def sources_in(package):
    return {path.relative_to(package): path.read_bytes() for path in package.rglob("*.py")}


@pytest.fixture(scope="module")
def installs(tmp_path_factory):
    """The bin folders of two environments, each with the `sglang` extra, by SGLang's version.

    They are kept between runs. Only this package is installed anew.
    """
    directory = tmp_path_factory.mktemp("wheel")
    uv("build", "--wheel", "--out-dir", directory, ROOT)
    repository = committed_copy(directory / "repository")
    wheel = next(directory.glob("*.whl"))
    sources = {"0.5.23": wheel.as_uri(), "0.5.21": f"git+{repository.as_uri()}"}
    folders = {version: ROOT / ".tools" / "installs" / version for version in sources}
    for version, source in sources.items():
        folder, wanted = folders[version], (ROOT / "pyproject.toml").read_text()
        install = ("pip", "install", "--python", folder / "bin" / "python")
        stamp = folder / "built-for"
        if stamp.exists() and stamp.read_text() == wanted:
            uv(*install, "--no-deps", "--reinstall", f"smg-grpc-servicer @ {source}")
            continue
        uv("venv", "--clear", "--python", sys.executable, folder)
        # Of the three versions, only this one installs whole without a GPU.
        uv(
            *install,
            "--prerelease=allow",
            f"smg-grpc-servicer[sglang] @ {source}",
            "sglang==0.5.23",
        )
        uv(*install, "--no-deps", f"sglang=={version}")
        stamp.write_text(wanted)
    for folder in folders.values():
        (installed,) = folder.glob("lib/*/site-packages/smg_grpc_servicer")
        assert sources_in(installed) == sources_in(ROOT / "smg_grpc_servicer")
    return {version: folder / "bin" for version, folder in folders.items()}


def post(server, route, **body):
    request = urllib.request.Request(server.metrics_url + route, json.dumps(body).encode())
    with urllib.request.urlopen(request, timeout=60) as response:
        return response.status


@pytest.fixture(scope="module")
def launched(installs, tmp_path_factory):
    """Started together, since a start keeps only one core busy."""
    directory = tmp_path_factory.mktemp("launched")
    flags = ("--model-path", lively_gpt2(), "--enable-metrics", "--chunked-prefill-size", 8)
    # The warm-up's prompt takes several chunks.
    env = {"SMG_SERVICER_STALL_TIMEOUT": "2", "SMG_SERVICER_WARMUP_PROMPT_LENGTHS": "128"}
    env |= {"SMG_SERVICER_OPEN_ADMIN": "on", "SMG_SERVICER_STANDBY": "off"}
    env["SGLANG_TORCH_PROFILER_DIR"] = str(tmp_path_factory.getbasetemp())
    with contextlib.ExitStack() as running:
        servers = {}
        for version, switch in (("0.5.23", "--smg-grpc-mode"), ("0.5.21", "--grpc-mode")):
            command = (installs[version] / "python", "-m", "sglang.launch_server", switch)
            server = Server(directory, *flags, *CPU_FLAGS, command=command, env=env, cwd=directory)
            servers[version] = running.enter_context(server)
        yield {version: server.wait_ready() for version, server in servers.items()}


@pytest.mark.parametrize("version", ["0.5.23", "0.5.21"])
def test_sglangs_own_launcher_runs_us(launched, tmp_path, version):
    server = launched[version]
    assert server.stub.GetServerInfo(pb.GetServerInfoRequest()).sglang_version == version
    assert "1 x 128 tokens" in server.status().warmup.workers[0].steps_run
    assert server.generate(range(10, 30)).cached_tokens == 0
    assert {address.ip for address in server.inner_listeners()} == {"127.0.0.1"}
    assert server.pids("supervisor") == [server.process.pid]
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()

    prompt = encode("The capital of France is")
    complete = server.generate(prompt, 8, return_logprob=True, top_logprobs_num=2)
    assert list(complete.output_ids) == greedy_reference(reference_model(lively_gpt2()), prompt, 8)
    assert (complete.prompt_tokens, len(complete.output_logprobs.top_logprobs)) == (
        len(prompt),
        8,
    )
    assert server.generate(prompt).cached_tokens == len(prompt) - 1
    longest = server.stub.GetModelInfo(pb.GetModelInfoRequest()).max_req_input_len
    tokens = itertools.count(7)
    holds_until(
        lambda: server.generate([next(tokens)] * longest, 1).completion_tokens == 1,
        lambda: server.metric("health_signals_total", kind="requestless"),
    )
    assert "readiness fails" not in server.log
    dead_end = {"regex": "(yes|no)", "min_new_tokens": 8, "temperature": 0.7, "top_p": 0.9}
    slow = {"regex": r"(\w+ ?){1,50}\."}
    for sampling, words in ((dead_end, "no token satisfies"), (slow, "too costly")):
        code, details = failure(server.stream, prompt, 40, sampling=sampling)
        assert (code, words in details) == ("FAILED_PRECONDITION", True)
    stream = server.stream(tokens=1000, request_id="long", sampling={"n": 4})
    next(stream)
    server.stub.Abort(pb.AbortRequest(request_id="long"))
    assert completes(stream)[0].finish_reason == "abort"
    assert server.stub.FlushCache(common.FlushCacheRequest()).success
    with server.frozen("scheduler"):
        wait_until(lambda: server.check("readiness") is False, 3)
    server.wait_ready(10)

    assert server.metric("sglang:max_total_num_tokens") == 8192
    assert post(server, "/start_profile", output_dir=str(tmp_path), activities=["CPU"]) == 200
    assert post(server, "/stop_profile") == 200
    assert list(tmp_path.glob("*.trace.json.gz"))
    check_a_pause(server, "retract", 2.5, tokens=100)
    wait_until(lambda: server.metric("retractions_total") > 0)
    assert server.metric("queue_time_seconds_sum") > 0
    new = retrained(lively_gpt2(), tmp_path / "new")
    check_an_update(server, new, greedy_reference(reference_model(new), PROMPT, 4), tokens=40)
    server.admin(calls.UpdateWeights(lively_gpt2()))


def test_both_continue_after_a_kill_but_for_penalties(launched):
    stops = {"ignore_eos": False, "stop_token_ids": [9], "logit_bias": {"9": 99}}
    kinds = [
        {"return_logprob": True},
        {"sampling": stops | {"min_new_tokens": 90}},
        {"sampling": {"regex": "(ab|cd){20}[0-9]{900}"}},
    ]

    def begin(server, fields):
        return Reader(server.stream(PROMPT, 100, timeout=300, **fields))

    def seen(reader):
        (complete,) = reader.completes()
        return reader.tokens(), list(complete.output_logprobs.token_ids)

    cases = []
    for server in launched.values():
        cases.append((server, [seen(reader) for reader in [begin(server, each) for each in kinds]]))
    running = []
    for server, _ in cases:
        readers = [begin(server, each) for each in (*kinds, {"sampling": {"presence_penalty": 1}})]
        wait_until(lambda readers=readers: all(reader.responses for reader in readers), 30)
        running.append(readers)
        for pid in server.pids("scheduler"):
            os.kill(pid, signal.SIGKILL)
    for (server, expected), (*readers, penalized) in zip(cases, running, strict=True):
        assert list(map(seen, readers)) == expected
        assert (penalized.status(), "penalties" in penalized.call.details()) == (
            "UNAVAILABLE",
            True,
        )
        wait_until(lambda server=server: server.metric("requests_resumed_total") == len(kinds))
        assert "starts anew" not in server.log
    for server in launched.values():
        with nothing_left_of(server):
            server.process.terminate()
            assert server.wait_exit() == 0


@pytest.mark.long
def test_sglang_serve_runs_us(installs, tmp_path):
    """The same command on 1.0.1 starts the server of test_llama_and_lora.py."""
    commands = [(folder / "sglang", "serve", "--model-type", "smg") for folder in installs.values()]
    model = lively_gpt2()
    with (
        Server(tmp_path, model, command=commands[0], cwd=tmp_path) as first,
        Server(tmp_path, "--model-path", model, command=commands[1], cwd=tmp_path) as second,
    ):
        for server in (first, second):
            assert server.wait_ready().generate().completion_tokens == 4
            assert "starts anew" not in server.log
