"""SGLang 0.5.x, SGLang's own commands, and installs made outside the checkout."""

import contextlib
import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.calls import completes, failure
from tests.support.models import CPU_FLAGS, distilgpt2, encode, greedy_reference, reference_model
from tests.support.server import ROOT, Server, nothing_left_of
from tests.support.waiting import wait_until

UV = ROOT / ".tools" / "uv" / "bin" / "uv"


def uv(*arguments):
    subprocess.run([UV, "--quiet", *arguments], check=True)


@pytest.fixture(scope="module")
def installs(tmp_path_factory):
    """The bin folders of two environments, each with the `sglang` extra, by SGLang's version."""
    directory = tmp_path_factory.mktemp("installs")
    uv("build", "--wheel", "--out-dir", directory, ROOT)
    sources = {"0.5.23": next(directory.glob("*.whl")).as_uri(), "0.5.21": f"git+{ROOT.as_uri()}"}
    for version, source in sources.items():
        uv("venv", "--python", sys.executable, directory / version)
        install = ("pip", "install", "--python", directory / version / "bin" / "python")
        # Of the three versions, only this one installs whole without a GPU.
        uv(
            *install,
            "--prerelease=allow",
            f"smg-grpc-servicer[sglang] @ {source}",
            "sglang==0.5.23",
        )
        uv(*install, "--no-deps", f"sglang=={version}")
    yield {version: directory / version / "bin" for version in sources}
    for version in sources:
        subprocess.run(["rm", "-rf", directory / version], check=True)


def post(server, route, **body):
    request = urllib.request.Request(server.metrics_url + route, json.dumps(body).encode())
    with urllib.request.urlopen(request, timeout=60) as response:
        return response.status


@pytest.fixture(scope="module")
def launched(installs, tmp_path_factory):
    """Started together, since a start keeps only one core busy."""
    directory = tmp_path_factory.mktemp("launched")
    flags = ("--model-path", distilgpt2(), "--enable-metrics", "--chunked-prefill-size", 8)
    # The warm-up's prompt takes several chunks.
    env = {"SMG_SERVICER_STALL_TIMEOUT": "2", "SMG_SERVICER_WARMUP_PROMPT_LENGTHS": "128"}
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
    assert server.pids("supervisor") == [server.process.pid]
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()

    prompt = encode("The capital of France is")
    complete = server.generate(prompt, 8, return_logprob=True, top_logprobs_num=2)
    assert list(complete.output_ids) == greedy_reference(reference_model(distilgpt2()), prompt, 8)
    assert (complete.prompt_tokens, len(complete.output_logprobs.top_logprobs)) == (
        len(prompt),
        8,
    )
    assert server.generate(prompt).cached_tokens == len(prompt) - 1
    longest = server.stub.GetModelInfo(pb.GetModelInfoRequest()).max_req_input_len
    assert server.generate([7] * longest, 1).completion_tokens == 1
    assert server.metric("health_signals_total", kind="requestless") > 0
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
    with nothing_left_of(server):
        server.process.terminate()
        assert server.wait_exit() == 0


def test_sglang_serve_runs_us(installs, tmp_path):
    """The same command on 1.0.1 starts the server of test_llama_and_lora.py."""
    commands = [(folder / "sglang", "serve", "--model-type", "smg") for folder in installs.values()]
    with (
        Server(tmp_path, distilgpt2(), command=commands[0], cwd=tmp_path) as first,
        Server(tmp_path, "--model-path", distilgpt2(), command=commands[1], cwd=tmp_path) as second,
    ):
        for server in (first, second):
            assert server.wait_ready().generate().completion_tokens == 4
