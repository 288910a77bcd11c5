"""SGLang's own two front ends, the offline Engine and the HTTP server, and load for each."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
import urllib.request

import aiohttp
import psutil
import uvloop

from benchmarks.contenders import Contender, load_files_of
from benchmarks.load import prompt
from tests.support.server import ROOT
from tests.support.waiting import wait_until


@contextlib.contextmanager
def offline_engine(directory, flags, env):
    """Gives a function from streams and tokens to the seconds that they take."""
    command = [sys.executable, "-P", ROOT / "benchmarks" / "offline_engine.py", *map(str, flags)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    log_path = directory / "offline.log"

    def result():
        found = next((line for line in engine.stdout if line.startswith("result: ")), None)
        assert found, log_path.read_text()[-4000:]
        return float(found.split()[1])

    def seconds_for(streams, tokens):
        question = [[prompt() for _ in range(streams)], tokens]
        print(json.dumps(question), file=engine.stdin, flush=True)
        return result()

    with (
        log_path.open("w") as log,
        subprocess.Popen(command, stderr=log, env=os.environ | env, **pipes) as engine,
    ):
        yield seconds_for
        for path in load_files_of(psutil.Process(engine.pid).children()):
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def http_server(directory, flags, env):
    """Likewise. Each request is a stream of its own."""
    command = (sys.executable, "-P", "-m", "sglang.launch_server", "--skip-server-warmup")

    def is_up():
        assert server.process.poll() is None, server.log[-4000:]
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://{server.address}/model_info").read()

    def seconds_for(streams, tokens):
        wait_until(is_up, 400, "SGLang's HTTP server")
        return uvloop.run(_stream_all(f"http://{server.address}/generate", streams, tokens))

    with Contender(directory, *flags, command=command, env=env, cwd=directory) as server:
        yield seconds_for


async def _stream_all(url, streams, tokens):
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}

    async def one():
        body = {"input_ids": prompt(), "sampling_params": sampling, "stream": True}
        async with session.post(url, json=body) as response:
            # Only the last event is parsed, as in our own load.
            *_, last, _done = (await response.read()).rstrip().rsplit(b"data: ", 2)
        assert json.loads(last)["meta_info"]["completion_tokens"] == tokens

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        began = time.perf_counter()
        await asyncio.gather(*(one() for _ in range(streams)))
        return time.perf_counter() - began
