"""Large answers and preferred values, as the router's clients get them."""

import json

import pytest

from tests.support.models import lively_gpt2
from tests.support.router import Router
from tests.support.server import Server

PREFERRED = {"temperature": 0, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    directory = tmp_path_factory.mktemp("routed")
    flags = ("--model-path", lively_gpt2(), "--served-model-name", "tiny", "--standby", "off")
    with (
        Server(directory, *flags, "--preferred-sampling-params", json.dumps(PREFERRED)) as server,
        Router(
            directory, f"grpc://{server.wait_ready().address}", "--model-path", lively_gpt2()
        ) as router,
    ):
        yield router.wait_ready()


def with_logprobs(tokens):
    sampling = {"max_new_tokens": tokens, "ignore_eos": True}
    return {
        "model": "tiny",
        "text": "Once",
        "sampling_params": sampling,
        "return_logprob": True,
        "top_logprobs_num": 1000,
    }


def test_a_stream_with_more_than_4_mib_of_logprobs_ends_well(router):
    last = router.events("/generate", **with_logprobs(700))[-1]["meta_info"]
    assert (last["completion_tokens"], bool(last["finish_reason"])) == (700, True)


def test_an_unstreamed_answer_has_the_room_that_the_docs_state(router):
    assert router.status_of("/generate", **with_logprobs(4_194_000 // (7 * 1000 + 20))) == 200
    assert router.status_of("/generate", **with_logprobs(700)) != 200


def test_preferred_values_reach_a_client_that_sets_none(router):
    def complete(**options):
        return router.post("/v1/completions", model="tiny", prompt="Once", **options)

    preferred = complete()
    assert preferred["usage"]["completion_tokens"] == 6
    assert preferred["choices"] == complete(temperature=0, max_tokens=6)["choices"]
    assert preferred["choices"] != complete(temperature=2, max_tokens=6)["choices"]
