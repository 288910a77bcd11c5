"""The real SMG router, in front of us and a real scheduler."""

import json

import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.e2e.single_rank.test_generate import PROMPT, SCHEMA, reference
from tests.support.models import decode, distilgpt2
from tests.support.router import Router
from tests.support.waiting import wait_until

COMPLETION = {"model": "distilgpt2", "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
CHAT = {
    "model": "distilgpt2",
    "max_tokens": 8,
    "temperature": 0,
    "messages": [{"role": "user", "content": PROMPT}],
}
GENERATE = {
    "model": "distilgpt2",
    "text": PROMPT,
    "sampling_params": {"max_new_tokens": 8, "temperature": 0},
}


@pytest.fixture(scope="module")
def router(server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("router")
    template = directory / "chat.jinja"
    template.write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    flags = ("--policy", "cache_aware", "--model-path", distilgpt2(), "--chat-template", template)
    with Router(directory, f"grpc://{server.address}", *flags) as router:
        yield router.wait_ready()


@pytest.fixture(scope="module")
def text():
    return decode(reference(PROMPT, 8))


def test_completions(router, text):
    answer = router.post("/v1/completions", **COMPLETION, n=2)
    assert [(choice["index"], choice["text"]) for choice in answer["choices"]] == [
        (0, text),
        (1, text),
    ]
    events = router.events("/v1/completions", **COMPLETION)
    assert "".join(choice["text"] for event in events for choice in event["choices"]) == text


def test_chat(router, text):
    (choice,) = router.post("/v1/chat/completions", **CHAT, logprobs=True, top_logprobs=2)[
        "choices"
    ]
    assert choice["message"]["content"].strip() == text.strip()
    assert [len(each["top_logprobs"]) for each in choice["logprobs"]["content"]] == [2] * 8
    texts = ["", ""]
    for event in router.events("/v1/chat/completions", **CHAT, n=2):
        for choice in event["choices"]:
            texts[choice["index"]] += choice["delta"].get("content") or ""
    assert texts == [text, text]


def test_generate(router, text):
    answer = router.post("/generate", **GENERATE, return_logprob=True)
    answer = answer[0] if isinstance(answer, list) else answer
    assert answer["text"] == text
    assert len(answer["meta_info"]["output_token_logprobs"]) == 8
    assert router.events("/generate", **GENERATE)[-1]["text"] == text


def test_a_stop_string(router, text):
    stop = " ".join(text.split()[2:4])
    (choice,) = router.post("/v1/completions", **COMPLETION, stop=[stop])["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text.partition(stop)[0], "stop")


def test_a_schema(router):
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    body = {**CHAT, "max_tokens": 60, "frequency_penalty": 2, "response_format": wanted}
    (choice,) = router.post("/v1/chat/completions", **body)["choices"]
    assert isinstance(json.loads(choice["message"]["content"])["ok"], bool)


def test_an_empty_prompt_is_the_clients_fault(router):
    assert router.status_of("/v1/completions", **{**COMPLETION, "prompt": ""}) == 400


def test_a_disconnect_stops_the_work(router, server):
    def running():
        return server.stub.GetLoads(pb.GetLoadsRequest()).aggregate.total_reqs

    body = {**COMPLETION, "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with router.open("/v1/completions", body) as response:
        response.readline()
        wait_until(lambda: running() == 1)
    wait_until(lambda: running() == 0, 5)


def test_cache_aware_routing_learns_from_our_kv_events(router):
    router.post("/v1/completions", **{**COMPLETION, "prompt": "A prompt that is not cached yet"})
    wait_until(lambda: "Learned block_size from KV event" in router.log_path.read_text())


def test_a_frozen_worker_is_dropped_and_then_readmitted(router, server, text):
    with server.frozen("scheduler"):
        wait_until(lambda: not router.is_ready(), 20)
        assert router.status_of("/v1/completions", **COMPLETION) == 503
    router.wait_ready()
    assert router.post("/v1/completions", **COMPLETION)["choices"][0]["text"] == text
