"""One replica of a model that loads slowly, behind the real router, with no timeout given."""

import os
import time

from tests.support.calls import failure
from tests.support.faults import FaultyServer
from tests.support.models import distilgpt2, greedy_reference, reference_model, tiny_gpt2
from tests.support.readers import Reader, in_background
from tests.support.router import Router
from tests.support.waiting import holds_until

# At 120 this is the product's own scale.
LEAST_TIMEOUT = float(os.environ.get("LEAST_RESTART_TIMEOUT", 3))


def test_no_client_sees_a_crash_and_bad_hardware_ends_the_server(tmp_path):
    flags = ("--model-path", tiny_gpt2(), "--served-model-name", "tiny", "--node-name", "gpu-7")
    flags += ("--least-restart-timeout", LEAST_TIMEOUT, "--queue-while-recovering", "on")
    options = {"always": {"load_time": LEAST_TIMEOUT + 1, "step_time": 0.02}}
    options["env"] = {"SGLANG_ENABLE_WEIGHT_PAGE_CACHE_PREFETCH": "1"}
    with (
        FaultyServer(tmp_path, *flags, **options) as server,
        Router(
            tmp_path, f"grpc://{server.wait_ready().address}", "--model-path", distilgpt2()
        ) as router,
    ):

        def ask(number):
            body = {"model": "tiny", "prompt": "Hello", "max_tokens": 4, "temperature": 0}
            if number % 2:
                return router.post("/v1/completions", **body)["choices"][0]["text"]
            return "".join(
                e["choices"][0]["text"] for e in router.events("/v1/completions", **body)
            )

        def ask_once_a_second():
            if time.monotonic() > began + len(answers):
                answers.append(in_background(ask, len(answers)))
            return server.check("readiness")

        router.wait_ready()
        undisturbed, stream = ask(0), Reader(server.stream([5, 6, 7], 100, timeout=900))
        began, answers = time.monotonic(), []
        holds_until(ask_once_a_second, lambda: len(stream.tokens()) > 10)
        server.kill()
        holds_until(ask_once_a_second, lambda: stream.done, 900)
        assert stream.tokens() == greedy_reference(reference_model(tiny_gpt2()), [5, 6, 7], 100)
        assert len(answers) > LEAST_TIMEOUT + 2
        assert {answer.result(60) for answer in answers} == {undisturbed}
        assert server.log.count(f"prefetching {tiny_gpt2()}/model.safetensors") == 2

        server.inject(most_tokens=100, load_time=0)
        assert failure(server.stream, [9] * 200)[0] == "UNAVAILABLE"
        assert server.wait_exit(120) == 3
        assert "too many tokens; it also fails on a request of our own (200 tokens)" in server.log
        assert "ended the engine" not in server.log
