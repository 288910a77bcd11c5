import pytest

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc import calls
from tests.support.calls import completes
from tests.support.faults import FaultyServer
from tests.support.models import retrained, tiny_gpt2
from tests.support.waiting import holds_for, wait_until

pytestmark = pytest.mark.patient
STALL = 4


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("storage")


@pytest.fixture(scope="module")
def server(store, tmp_path_factory):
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
    env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(store)}
    with FaultyServer(tmp_path_factory.mktemp("hicache"), *flags, env=env) as server:
        yield server.wait_ready()


def test_a_slow_prefetch_is_no_stall(server):
    with server.fault(storage_blocks=True):
        stream = server.stream(range(600))
        wait_until(lambda: server.status().ranks[0].reason == "1 requests wait for storage")
        holds_for(lambda: server.states() == ["waiting_on_peer"], 2 * STALL)
    assert completes(stream)[0].completion_tokens == 4


def test_an_update_is_refused_and_the_store_is_left_alone(server, store, tmp_path):
    page = store / "another-replicas-page.bin"
    page.write_bytes(b"kept")
    tokens, version = server.generate().output_ids, server.status().weight_version
    new = retrained(tiny_gpt2(), tmp_path / "new")
    with pytest.raises(RequestError, match="--hicache-storage-backend") as refusal:
        server.admin(calls.UpdateWeights(new, weight_version="second"))
    assert (refusal.value.code, page.read_bytes()) == ("FAILED_PRECONDITION", b"kept")
    assert (server.generate().output_ids, server.status().weight_version) == (tokens, version)
