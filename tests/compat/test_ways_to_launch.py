"""SGLang 0.5.x, SGLang's own commands, and installs made outside the checkout."""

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


@pytest.mark.parametrize(
    ("version", "switch"), [("0.5.23", "--smg-grpc-mode"), ("0.5.21", "--grpc-mode")]
)
def test_sglangs_own_launcher_runs_us(installs, tmp_path, version, switch):
    command = (installs[version] / "python", "-m", "sglang.launch_server")
    flags = (
        "--model-path",
        distilgpt2(),
        switch,
        "--enable-metrics",
        "--chunked-prefill-size",
        8,
        *CPU_FLAGS,
    )
    # The warm-up's prompt takes several chunks.
    env = {"SMG_SERVICER_STALL_TIMEOUT": "2", "SMG_SERVICER_WARMUP_PROMPT_LENGTHS": "128"}
    with Server(tmp_path, *flags, command=command, env=env, cwd=tmp_path) as server:
        server.wait_ready()
        assert server.stub.GetServerInfo(pb.GetServerInfoRequest()).sglang_version == version
        assert "1 x 128 tokens" in server.status().warmup.workers[0].steps_run
        assert server.generate(range(10, 30)).cached_tokens == 0
        assert server.pids("supervisor") == [server.process.pid]
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()

        prompt = encode("The capital of France is")
        complete = server.generate(prompt, 8, return_logprob=True, top_logprobs_num=2)
        assert list(complete.output_ids) == greedy_reference(
            reference_model(distilgpt2()), prompt, 8
        )
        assert (complete.prompt_tokens, len(complete.output_logprobs.top_logprobs)) == (
            len(prompt),
            8,
        )
        assert server.generate(prompt).cached_tokens == len(prompt) - 1
        longest = server.stub.GetModelInfo(pb.GetModelInfoRequest()).max_req_input_len
        assert server.generate([7] * longest, 1).completion_tokens == 1
        assert server.metric("health_signals_total", kind="requestless") > 0
        assert "readiness fails" not in server.log
        for regex, words in (
            (r"a[^\s\S]", "no token satisfies"),
            (r"(\w+ ?){1,50}\.", "too costly"),
        ):
            sampling = {"regex": regex, "temperature": 0.7, "top_p": 0.9}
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


@pytest.mark.parametrize("version", ["0.5.21", "0.5.23"])
def test_sglang_serve_runs_us(installs, tmp_path, version):
    """The same command on 1.0.1 starts the server of test_llama_and_lora.py."""
    command = (installs[version] / "sglang", "serve", "--model-type", "smg")
    with Server(tmp_path, distilgpt2(), command=command, cwd=tmp_path) as server:
        assert server.wait_ready().generate().completion_tokens == 4
