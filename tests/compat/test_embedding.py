import pytest
import torch
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from transformers import AutoModel

from tests.support.calls import failure
from tests.support.models import hub_model, tokenizer_of
from tests.support.server import Server
from tests.support.waiting import wait_until

pytestmark = pytest.mark.patient


def test_minilm_embeddings_match_transformers(tmp_path):
    folder = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    with Server(tmp_path, "--model-path", folder, "--is-embedding", "--stall-timeout", 4) as server:
        reference = AutoModel.from_pretrained(folder).eval()
        server.wait_ready()
        prompts = [
            tokenizer_of(folder).encode(text).ids
            for text in ("A cat sat.", "Stocks fell sharply today.")
        ]
        calls = [
            server.stub.Embed.future(pb.EmbedRequest(tokenized={"input_ids": ids}))
            for ids in prompts
        ]
        for ids, call in zip(prompts, calls, strict=True):
            with torch.no_grad():
                states = reference(torch.tensor([ids])).last_hidden_state[0]
            # SGLang pools a BERT model by its first token.
            expected = torch.nn.functional.normalize(states[0], dim=0)
            assert (call.result().embedding_dim, call.result().prompt_tokens) == (384, len(ids))
            assert list(call.result().embedding) == pytest.approx(expected.tolist(), abs=1e-4)

        wait_until(lambda: server.metric("health_signals_total", kind="request_backed") >= 2)
        assert server.check("readiness")
        assert failure(server.stream)[0] == "INVALID_ARGUMENT"
        odd_types = pb.EmbedRequest(tokenized={"input_ids": [101]}, token_type_ids=[2])
        assert failure(server.stub.Embed, odd_types)[0] == "INVALID_ARGUMENT"
        longest = server.stub.GetModelInfo(pb.GetModelInfoRequest()).max_req_input_len
        assert server.stub.Embed(
            pb.EmbedRequest(tokenized={"input_ids": [2000] * longest})
        ).embedding

        # Together they are longer than a prefill chunk, and each begins as the others do.
        long_inputs = [[101, *[2000 + number] * (longest - 2), 102] for number in range(32)]
        requests = [pb.EmbedRequest(tokenized={"input_ids": ids}) for ids in long_inputs]
        at_once = [server.stub.Embed.future(request) for request in requests]
        vectors = [list(call.result().embedding) for call in at_once]
        for number in (0, 31):
            with torch.no_grad():
                first = reference(torch.tensor([long_inputs[number]])).last_hidden_state[0, 0]
            expected = torch.nn.functional.normalize(first, dim=0).tolist()
            assert vectors[number] == pytest.approx(expected, abs=1e-4)
        too_long = pb.EmbedRequest(texts=["a " * 400, "b " * 400], is_cross_encoder=True)
        assert failure(server.stub.Embed, too_long)[0] == "INVALID_ARGUMENT"
