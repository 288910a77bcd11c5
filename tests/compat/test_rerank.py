import json

import pytest
import torch
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support.calls import failure
from tests.support.models import hub_model
from tests.support.server import Server


def test_a_sequence_classifier_scores_pairs_as_transformers_does(tmp_path):
    folder = hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    with Server(tmp_path, "--model-path", folder, "--is-embedding") as server:
        model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
        server.wait_ready()
        info = server.stub.GetModelInfo(pb.GetModelInfoRequest())
        assert (info.num_labels, json.loads(info.id2label_json)) == (1, {"0": "LABEL_0"})
        for document in ("Paris is the capital of France.", "Bananas are yellow."):
            pair = ["What is the capital of France?", document]
            inputs = AutoTokenizer.from_pretrained(folder)(*pair, return_tensors="pt")
            with torch.no_grad():
                expected = pytest.approx(model(**inputs).logits[0].tolist(), abs=1e-3)
            as_texts = pb.EmbedRequest(texts=pair, is_cross_encoder=True)
            as_tokens = pb.EmbedRequest(
                tokenized={"input_ids": inputs["input_ids"][0].tolist()},
                token_type_ids=inputs["token_type_ids"][0].tolist(),
            )
            assert list(server.stub.Embed(as_texts).embedding) == expected
            assert list(server.stub.Embed(as_tokens).embedding) == expected
        too_long = pb.EmbedRequest(texts=["a " * 400, "b " * 400], is_cross_encoder=True)
        assert failure(server.stub.Embed, too_long)[0] == "INVALID_ARGUMENT"
