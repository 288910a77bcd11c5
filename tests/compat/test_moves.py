"""Streams that outlive a real replica, behind a relay and the real router."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from safetensors.torch import save_file
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.calls import failure, generate_request, resume, weights_ids
from tests.support.docs import example
from tests.support.faults import FaultyServer
from tests.support.fleet import Fleet, breaking_before_complete, wait_for_both
from tests.support.image_chats import as_content, picture
from tests.support.mixed import KINDS, LONG_STOP, SCHEMA, TOKENS, seen
from tests.support.models import decode, encode
from tests.support.readers import Reader, in_background
from tests.support.relay import Relay
from tests.support.vision_models import tiny_qwen3_vl
from tests.support.waiting import wait_until

# The router knows a family by its name.
MODEL = "qwen3-vl"
STEP = 0.05
DRAIN = 2
ENDLESS = {"ignore_eos": True}
CHATS = [
    ENDLESS,
    ENDLESS | {"stream": False},
    ENDLESS | {"n": 3},
    ENDLESS | {"logprobs": True, "top_logprobs": 2},
    ENDLESS | {"frequency_penalty": 2, "presence_penalty": 1, "repetition_penalty": 1.5},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": SCHEMA}}},
    {"regex": "(ab|cd){20}[0-9]{200}Q[x-z]{300}", "stop": ["Q"], "min_tokens": 20},
    ENDLESS | {"logprobs": True, "image": True},
]


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    with open(f"{tiny_qwen3_vl()}/config.json") as file:
        config = json.load(file)
    text, generator = config.get("text_config", config), torch.Generator().manual_seed(0)
    shapes = {"A": (8, text["hidden_size"]), "B": (text["hidden_size"], 8)}
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight": torch.randn(
            shape, generator=generator
        )
        for layer in range(text["num_hidden_layers"])
        for half, shape in shapes.items()
    }
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def running(tmp_path_factory, adapter):
    directory = tmp_path_factory.mktemp("moves")
    flags = (
        *("--model-path", tiny_qwen3_vl(), "--served-model-name", MODEL),
        *("--drain-timeout", DRAIN, "--reasoning-parser", "deepseek-r1"),
        *("--lora-paths", f"later={adapter}"),
        "--enable-return-hidden-states",
    )

    def launch(port):
        options = {"env": {"OMP_NUM_THREADS": "1"}, "port": port}
        return FaultyServer(directory, *flags, "--port", port, **options)

    with Fleet(directory, launch) as fleet:
        yield fleet.open("--freeze-timeout", 4)


@pytest.fixture
def fleet(running):
    running.inject()
    running.mend()
    wait_for_both(running.router)
    return running


def chat(router, number, **fields):
    """By index its text, then its usage and its logprobs."""
    parts = [decode([300 + number, 11]), *[picture(number)] * fields.pop("image", False)]
    body = {"model": MODEL, "temperature": 0, "max_tokens": TOKENS, "separate_reasoning": False}
    body |= {"messages": [{"role": "user", "content": list(map(as_content, parts))}], **fields}
    if body.pop("stream", True):
        body["stream_options"] = {"include_usage": True}
        events = router.events("/v1/chat/completions", **body)
    else:
        events = [router.post("/v1/chat/completions", **body)]
    assert not [event for event in events if "error" in event]
    texts, logprobs = {}, []
    for choice in (choice for event in events for choice in event["choices"]):
        part = choice.get("message") or choice["delta"]
        text = (part.get("content") or "") + (choice.get("finish_reason") or "")
        texts[choice["index"]] = texts.get(choice["index"], "") + text
        logprobs += [each["logprob"] for each in (choice.get("logprobs") or {}).get("content", ())]
    usage = events[-1]["usage"]
    return texts, (usage["prompt_tokens"], usage["completion_tokens"]), logprobs


def start_mixed(fleet, relay=None, router=None):
    """16 through the router, and 16 with what it would drop to the first replica's port."""
    for server in fleet.replicas:
        assert server.stub.FlushCache(common.FlushCacheRequest(timeout_s=10)).success
    relay, router = relay or fleet.relay, router or fleet.router
    # SGLang makes the id of an adapter on the command line from its name and its path.
    [adapter] = server.stub.ListLoadedLoRAAdapters(
        pb.ListLoadedLoRAAdaptersRequest()
    ).loaded_adapters
    direct = [kind | {"lora_id": adapter.lora_id} if "lora_id" in kind else kind for kind in KINDS]
    readers = [
        Reader(relay.stream([100 + number, 222, 3333, 44], TOKENS, timeout=300, **fields))
        for number, fields in enumerate(direct)
    ]
    # Shuffled a little, so that taking turns gives each kind to each replica.
    kinds = [*CHATS, *CHATS[1:], CHATS[0]]
    return readers, [in_background(chat, router, n, **kind) for n, kind in enumerate(kinds)]


@pytest.fixture(scope="module")
def undisturbed(running):
    readers, chats = start_mixed(running)
    direct, routed = list(map(seen, readers)), [each.result(200) for each in chats]
    stopped = [exact[0][0] for exact, _ in direct[8:10]]
    assert (stopped[0].completion_tokens, stopped[1].matched_stop_str) == (71, LONG_STOP)
    assert all(texts[0] for texts, _, _ in routed)
    assert routed[7][2] != pytest.approx(routed[3][2], abs=0.1)
    return direct, routed


def in_the_middle(fleet):
    fleet.inject(step_time=STEP)
    readers, chats = start_mixed(fleet)
    wait_until(lambda: len(readers[0].tokens()) > 10 and fleet.relay.metric("streams") == 32, 120)
    return readers, chats


def assert_undisturbed(started, undisturbed):
    (readers, chats), (direct, routed) = started, undisturbed
    for kind, reader, (exact, numbers) in zip(KINDS, readers, direct, strict=True):
        assert seen(reader) == (exact, pytest.approx(numbers, abs=2e-3)), kind
    for answer, (texts, usage, logprobs) in zip(chats, routed, strict=True):
        assert answer.result(200) == (texts, usage, pytest.approx(logprobs, abs=2e-3))


def assert_moved(fleet, count, cause, before):
    """The router gives the first replica about half of its own."""
    wait_until(lambda: fleet.relay.metric("streams") == 0)
    assert fleet.relay.metric("streams_moved_total", cause=cause) - before[cause] >= count
    assert fleet.relay.metric("streams_lost_total") == 0


@pytest.fixture
def moved(fleet):
    causes = ("lost", "frozen", "drain")
    return {cause: fleet.relay.metric("streams_moved_total", cause=cause) for cause in causes}


def test_a_break_just_before_complete(fleet, undisturbed):
    first, second = fleet.replicas
    with (
        breaking_before_complete(first) as address,
        Relay(fleet.directory, f"{address},{second.address}") as relay,
    ):
        router = fleet.router_before(relay.wait_ready(2))
        assert_undisturbed(start_mixed(fleet, relay, router), undisturbed)
        wait_until(lambda: relay.metric("streams_moved_total", cause="lost") >= 20)
        router.process.kill()


def test_an_output_that_has_ended_gets_only_its_complete(fleet):
    first, second = fleet.replicas
    x, end = encode("x")[0], first.stub.GetModelInfo(pb.GetModelInfoRequest()).eos_token_ids[0]
    for sampling, reason in [
        ({"stop": ["xxx"], "logit_bias": {str(x): 99}}, "stop"),
        ({"logit_bias": {str(end): 99}, "min_new_tokens": 3}, "stop"),
        ({"regex": "[ab]{5}"}, "stop"),
        ({"max_new_tokens": 3, "ignore_eos": True}, "length"),
        ({"max_new_tokens": 0}, "length"),
    ]:
        fields = {"return_logprob": True, "top_logprobs_num": 1, "logprob_start_len": 0}
        request = generate_request(tokens=20, sampling={"ignore_eos": False} | sampling, **fields)
        *chunks, last = first.stub.Generate(request)
        assert (bool(chunks), last.complete.finish_reason) == (True, reason)
        assert [each.complete for each in resume(second, request, chunks)] == [last.complete]


def test_tokens_that_the_grammar_forbids_hurt_only_their_request(fleet):
    server = fleet.replicas[0]
    free = list(server.stream(tokens=4))[:-1]
    bound = generate_request(tokens=20, sampling={"regex": "[0-9]{30}"})
    assert failure(resume, server, bound, free) == (
        "INVALID_ARGUMENT",
        "the responses do not follow the constraint",
    )
    assert server.generate().completion_tokens == 4
    assert server.status().recovery.restarts == 0


def test_the_client_of_the_docs_goes_on_at_the_next_replica(fleet):
    first, second = fleet.replicas
    code = example("docs/relay.md", "ResumeRequest(")
    assert len(code.splitlines()) < 40
    code = code.replace("127.0.0.1:30010", second.address)
    expected = first.generate([7454, 2402, 257, 640], 200).output_ids
    with breaking_before_complete(first) as address:
        command = [sys.executable, "-c", code.replace("127.0.0.1:30000", address)]
        assert list(map(int, subprocess.check_output(command).split())) == expected
    wait_until(lambda: second.metric("rpcs_total", method="Resume", code="OK"))


@pytest.mark.long
def test_a_frozen_replica(fleet, undisturbed, moved):
    started, first = in_the_middle(fleet), fleet.replicas[0]
    with first.frozen_whole():
        fleet.replicas[1].inject()
        assert_undisturbed(started, undisturbed)
    made = first.metric("tokens_total", kind="generated")
    wait_until(lambda: first.status().requests_in_flight == 0)
    # A few steps, of the 60 or so that its streams had left.
    assert first.metric("tokens_total", kind="generated") - made < 30 * 15
    assert_moved(fleet, 20, "frozen", moved)


@pytest.mark.long
def test_a_drains_deadline(fleet, undisturbed, moved):
    started, first = in_the_middle(fleet), fleet.replicas[0]
    first.inject(step_time=4 * STEP)
    first.process.terminate()
    assert first.wait_exit() == 0
    assert_undisturbed(started, undisturbed)
    assert_moved(fleet, 20, "drain", moved)


@pytest.mark.long
def test_a_killed_worker_and_a_second_loss_in_the_same_streams(fleet, undisturbed, moved):
    started, (first, second) = in_the_middle(fleet), fleet.replicas
    second.inject(step_time=4 * STEP)
    had = len(started[0][0].tokens())
    os.kill(first.pids("worker")[0], signal.SIGKILL)
    wait_until(lambda: len(started[0][0].tokens()) > had + 5, 60)
    # Or a request that starts over there would rightly count its own prompt as cached.
    flush = common.FlushCacheRequest(timeout_s=10)
    assert first.wait_ready().stub.FlushCache(flush, wait_for_ready=True).success
    second.kill_whole()
    assert_undisturbed(started, undisturbed)
    assert_moved(fleet, 32 + 10, "lost", moved)


@pytest.mark.long
def test_a_killed_worker(fleet, undisturbed, moved):
    started = in_the_middle(fleet)
    os.kill(fleet.replicas[0].pids("worker")[0], signal.SIGKILL)
    assert_undisturbed(started, undisturbed)
    assert_moved(fleet, 20, "lost", moved)


@pytest.mark.long
def test_a_rolling_upgrade_under_steady_load_shows_no_error(fleet, moved):
    done, answers, tokens = threading.Event(), [], int(30 / STEP)

    def client(length):
        while not done.is_set():
            began = time.monotonic()
            _, usage, _ = chat(fleet.router, 0, max_tokens=length, **ENDLESS)
            answers.append((length, usage[1], time.monotonic() - began))

    fleet.inject(step_time=STEP)
    clients = [in_background(client, length) for length in [tokens] * 6 + [4] * 2]
    try:
        for position in range(2):
            wait_until(lambda at=position: fleet.replicas[at].status().requests_in_flight > 1, 90)
            fleet.replicas[position].process.terminate()
            assert fleet.replicas[position].wait_exit() == 0
            fleet.mend()
            fleet.inject(step_time=STEP)
            wait_for_both(fleet.router)
    finally:
        done.set()
    for each in clients:
        each.result(200)
    assert all(asked == got for asked, got, _ in answers)
    assert min(seconds for asked, _, seconds in answers if asked == tokens) > 25
    assert_moved(fleet, 4, "drain", moved)


def test_a_killed_replica_and_samples_that_each_go_on_from_their_own(fleet, undisturbed, moved):
    started, first = in_the_middle(fleet), fleet.replicas[0]
    # The second word may only be the first again, so a sample that took up another's would show.
    pattern = "|".join(f"({word} ){{40}}" for word in ("red", "green", "blue", "black", "white"))
    sampling = {"n": 3, "temperature": 1, "regex": pattern, "ignore_eos": False}
    sampled = [Reader(fleet.relay.stream([50 + n], 300, sampling=sampling)) for n in range(3)]
    wait_until(lambda: all(len(r.tokens(index)) > 2 for r in sampled for index in range(3)), 60)
    assert not any(reader.done for reader in sampled)
    first.kill_whole()
    assert_undisturbed(started, undisturbed)
    texts = [[decode(each.output_ids[:-1]) for each in reader.completes()] for reader in sampled]
    assert all(re.fullmatch(pattern, text) for samples in texts for text in samples), texts
    assert any(len(set(samples)) > 1 for samples in texts)
    for reader in sampled:
        assert [reader.tokens(i) for i in range(3)] == [c.output_ids for c in reader.completes()]
        assert len(set(weights_ids(reader.responses))) == 1
    assert_moved(fleet, 23, "lost", moved)
