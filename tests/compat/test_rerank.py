import json

import pytest
import torch
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support.models import hub_model
from tests.support.server import Server

pytestmark = pytest.mark.patient


def test_a_sequence_classifier_scores_pairs_as_transformers_does(tmp_path):
    folder = hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    with Server(
        tmp_path, "--model-path", folder, "--is-embedding", "--allow-auto-truncate"
    ) as server:
        model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
        server.wait_ready()
        info = server.stub.GetModelInfo(pb.GetModelInfoRequest())
        assert (info.num_labels, json.loads(info.id2label_json)) == (1, {"0": "LABEL_0"})
        limit, tokenizer = info.max_req_input_len, AutoTokenizer.from_pretrained(folder)
        for document in ("Paris is the capital of France.", "Bananas are yellow. " * 900):
            pair = ["What is the capital of France?", document]
            inputs = tokenizer(*pair, truncation=True, max_length=limit, return_tensors="pt")
            whole = tokenizer(*pair, verbose=False)
            with torch.no_grad():
                expected = pytest.approx(model(**inputs).logits[0].tolist(), abs=1e-3)
            as_texts = pb.EmbedRequest(texts=pair, is_cross_encoder=True)
            as_tokens = pb.EmbedRequest(
                tokenized={"input_ids": whole["input_ids"]},
                token_type_ids=whole["token_type_ids"],
            )
            assert list(server.stub.Embed(as_texts).embedding) == expected
            assert list(server.stub.Embed(as_tokens).embedding) == expected
