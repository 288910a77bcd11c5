"""What the router does unasked. If one of these fails, docs/router.md is out of date."""

import json
import urllib.request

import pytest

from smg_grpc_servicer.ipc import calls
from tests.scripted.server import ScriptedServer
from tests.support.models import copy_tokenizer, distilgpt2
from tests.support.router import Router
from tests.support.waiting import wait_until

# A scripted scheduler counts up from token 0, and so writes !"#$%&'()*+,-./0123456789:;<=>?@ABC
COMPLETION = {"model": "scripted", "prompt": "!", "max_tokens": 90}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gaps")
    with ScriptedServer(directory, "--standby", "off", script={"step_time": 0.005}) as server:
        copy_tokenizer(distilgpt2(), server.model)
        url = f"grpc://{server.wait_ready().address}"
        with Router(directory, url, "--health-failure-threshold", 1) as router:
            yield server, router.wait_ready()


def test_a_stop_string_of_several_tokens_runs_on_and_is_billed(fleet):
    _, router = fleet
    answer = router.post("/v1/completions", **COMPLETION, stop="/0123")
    assert answer["choices"][0]["text"].endswith(",-.")
    assert answer["usage"]["completion_tokens"] == 90


def test_a_client_that_hangs_up_at_the_stop_ends_the_work(fleet):
    server, router = fleet
    body = {**COMPLETION, "max_tokens": 900, "stream": True}
    with router.open("/v1/completions", body) as stream:
        next(line for line in stream if b'"text":"3"' in line)
    wait_until(lambda: server.client_requests("abort"), 3)


def test_an_adapter_is_dropped_without_an_error(fleet):
    server, router = fleet
    assert router.status_of("/v1/completions", **COMPLETION, lora_path="missing") == 200
    assert server.client_requests()[-1]["lora_id"] is None


def test_the_old_weight_version_is_stamped_until_the_workers_label_is_changed(fleet):
    def stamp():
        [answer] = router.post(
            "/generate", model="scripted", text="!", sampling_params={"max_new_tokens": 1}
        )
        return answer["meta_info"]["weight_version"]

    server, router = fleet
    old = stamp()
    server.admin(calls.UpdateWeights(server.weights(0), weight_version="200"))
    assert stamp() == old != "200"
    [worker] = router.get("/workers")["workers"]
    body = json.dumps({"labels": {"weight_version": "200"}}).encode()
    url, headers = f"{router.url}/workers/{worker['id']}", {"Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(url, body, headers, method="PATCH")).close()
    wait_until(lambda: stamp() == "200")


def test_a_paused_replica_gives_503(fleet):
    server, router = fleet
    server.admin(calls.Pause("in_place"))
    wait_until(lambda: not router.is_ready())
    assert router.status_of("/v1/completions", **COMPLETION) == 503
