"""A real engine's restart beside a full disk, a frozen spare and the weight cache daemon."""

import contextlib
import os
import threading
from pathlib import Path

import psutil

from tests.support.faults import FaultyServer
from tests.support.models import greedy_reference, reference_model, tiny_gpt2, tiny_llama
from tests.support.namespaces import needs_unshare, with_own_shm
from tests.support.readers import Reader
from tests.support.server import CLI, is_running
from tests.support.waiting import wait_until

PROMPT = [5, 6, 7]


def outlives_a_kill(server, model):
    stream = Reader(server.stream(PROMPT, 60, timeout=300))
    wait_until(lambda: stream.responses)
    server.kill()
    return stream.completes()[0].output_ids == greedy_reference(reference_model(model), PROMPT, 60)


def fill(path):
    with contextlib.suppress(OSError), open(path, "ab", 0) as filler:
        while filler.write(bytes(4096)):
            pass


@contextlib.contextmanager
def kept_full(path):
    def keep_filling():
        while not is_over.wait(0.001):
            fill(path)

    is_over = threading.Event()
    fill(path)
    threading.Thread(target=keep_filling, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


@needs_unshare
def test_full_folders(tmp_path_factory):
    directory, temp = tmp_path_factory.mktemp("logs"), tmp_path_factory.mktemp("t")
    (directory / "config.yaml").write_text("max-running-requests: 8\n")
    own_temp = ("sh", "-c", f'mount -t tmpfs -o size=16m temp {temp} && exec "$@"', "sh")
    flags = ("--model-path", tiny_gpt2(), "--config", directory / "config.yaml", "--standby", "on")
    options = {
        "command": (*with_own_shm("16m"), *own_temp, *CLI, "serve"),
        "env": {"TMPDIR": str(temp)},
    }
    with FaultyServer(directory, *flags, always={"step_time": 0.02}, **options) as server:
        root = f"/proc/{server.wait_ready().wait_standby().process.pid}/root"
        assert list(Path(f"{root}{temp}").glob("smg-servicer-*"))
        with kept_full(f"{root}{temp}/filler"):
            fill(f"{root}/dev/shm/filler")
            assert outlives_a_kill(server, tiny_gpt2())
        os.unlink(f"{root}{temp}/filler")
        with kept_full(f"{root}/dev/shm/filler"):
            server.kill()
            assert server.wait_exit(120) == 1
    assert server.log.endswith("; /dev/shm is full\n")
    assert server.log.count("restarting the engine") == 2
    assert "OOM" not in server.log.splitlines()[-1]


def test_a_standby_whose_spare_is_frozen_gives_way_to_a_fresh_start(tmp_path):
    flags = ("--model-path", tiny_gpt2(), "--standby", "on", "--stall-timeout", 4)
    with FaultyServer(tmp_path, *flags, always={"step_time": 0.02}) as server:
        (standby,) = map(psutil.Process, server.wait_ready().wait_standby().pids("standby"))
        max(standby.children(), key=lambda child: child.memory_info().rss).suspend()
        assert outlives_a_kill(server, tiny_gpt2())
        assert "so the engine starts afresh" in server.log
        assert not is_running(standby)


def test_sglangs_own_weight_cache_daemon_is_started_and_says_that_it_needs_a_gpu(tmp_path):
    flags = ("--model-path", tiny_llama(), "--weight-cache-mode", "daemon")
    with FaultyServer(tmp_path, *flags) as server:
        assert server.wait_exit(180) == 1
    assert "daemon requires an IPC-capable platform" in server.log.splitlines()[-1]
    assert "Load weight" not in server.log
