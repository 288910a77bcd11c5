import pytest

from tests.support.calls import completes
from tests.support.faults import FaultyServer
from tests.support.models import tiny_gpt2
from tests.support.waiting import holds_for, wait_until

pytestmark = pytest.mark.patient
STALL = 4


def test_a_slow_prefetch_is_no_stall(tmp_path):
    flags = (
        *("--model-path", tiny_gpt2(), "--stall-timeout", STALL, "--enable-hierarchical-cache"),
        *(
            "--hicache-storage-backend",
            "file",
            "--hicache-storage-prefetch-policy",
            "wait_complete",
        ),
        # With these, nothing is copied from the device, which takes CUDA kernels.
        *("--hicache-write-policy", "write_back", "--hicache-io-backend", "direct"),
        *("--hicache-mem-layout", "layer_first"),
    )
    env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(tmp_path / "storage")}
    with FaultyServer(tmp_path, *flags, env=env) as server:
        with server.wait_ready().fault(storage_blocks=True):
            stream = server.stream(range(600))
            wait_until(lambda: server.status().ranks[0].reason == "1 requests wait for storage")
            holds_for(lambda: server.states() == ["waiting_on_peer"], 2 * STALL)
        assert completes(stream)[0].completion_tokens == 4
