"""Embeddings, against sentence-transformers."""

import shutil

import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.calls import failure
from tests.support.embedding_models import (
    MINILM,
    TEXTS,
    check_vectors,
    dense_decoder,
    edit_json,
    reference,
    save_dense_decoder,
)
from tests.support.models import hub_model
from tests.support.router import Router
from tests.support.server import Server
from tests.support.waiting import wait_until

pytestmark = pytest.mark.patient


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    flags = ("--model-path", MINILM, "--is-embedding", "--stall-timeout", 4)
    flags += ("--chunked-prefill-size", 384)
    with Server(tmp_path_factory.mktemp("minilm"), *flags) as server:
        reference(hub_model(MINILM))
        yield server.wait_ready()


def test_minilm_gives_the_mean_that_it_declares(minilm):
    check_vectors(minilm, hub_model(MINILM))
    response = minilm.stub.Embed(pb.EmbedRequest(tokenized={"input_ids": [101, 2000, 102]}))
    assert (response.embedding_dim, response.prompt_tokens) == (384, 3)
    wait_until(lambda: minilm.metric("health_signals_total", kind="request_backed") >= 2)
    assert minilm.check("readiness")
    answered = minilm.metric("requests_total", outcome="ok")
    assert minilm.metric("time_to_first_output_seconds_count") == answered > 0
    assert minilm.metric("queue_time_seconds_count") == answered


def test_inputs_as_long_as_the_model_declares(minilm):
    longest = minilm.stub.GetModelInfo(pb.GetModelInfoRequest()).max_req_input_len
    assert longest == reference(hub_model(MINILM)).max_seq_length == 256
    # Together they are longer than a prefill chunk, and each begins as the others do.
    texts = ["the " * (longest - 3) + str(number) for number in range(6)]
    check_vectors(minilm, hub_model(MINILM), texts)


def test_bad_requests(minilm):
    assert failure(minilm.stream)[0] == "INVALID_ARGUMENT"
    for request in (
        pb.EmbedRequest(tokenized={"input_ids": [101]}, token_type_ids=[2]),
        pb.EmbedRequest(tokenized={"input_ids": [2000] * 257}),
        pb.EmbedRequest(texts=["a " * 400, "b " * 400], is_cross_encoder=True),
    ):
        assert failure(minilm.stub.Embed, request)[0] == "INVALID_ARGUMENT"


def test_through_the_router(minilm, tmp_path):
    """MiniLM's tokenizer.json pads and cuts every text to 128 tokens."""
    with Router(tmp_path, f"grpc://{minilm.address}") as router:
        router.wait_ready()
        wait_until(lambda: router.status_of("/v1/embeddings", model=MINILM, input="a") == 200)
        for text in (*TEXTS, " ".join(TEXTS) * 9):
            (answer,) = router.post("/v1/embeddings", model=MINILM, input=text)["data"]
            expected = reference(hub_model(MINILM)).encode(text).tolist()
            assert answer["embedding"] == pytest.approx(expected, abs=1e-4)


def test_a_decoder_with_a_dense_layer_and_its_updates(tmp_path):
    flags = ("--model-path", dense_decoder(), "--chunked-prefill-size", 64, "--open-admin", "on")
    with Server(tmp_path, *flags) as server:
        retrained = save_dense_decoder(tmp_path / "retrained")
        reordered = shutil.copytree(retrained, tmp_path / "reordered")
        edit_json(reordered / "1_Pooling" / "config.json", pooling_mode=["mean"] * 6)
        server.wait_ready()
        check_vectors(server, dense_decoder())

        status, reply = server.post("/update_weights_from_disk", model_path=str(reordered))
        assert status == 400
        assert "it declares mean + mean" in reply["message"]
        # A prefix cache would now have every input.
        check_vectors(server, dense_decoder())

        assert server.post("/update_weights_from_disk", model_path=retrained)[0] == 200
        check_vectors(server, retrained)
