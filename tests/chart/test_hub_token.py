"""The real router, beside a stand-in for a hub and a proxy that notes what it is sent."""

import base64
import http.server
import io
import json
import threading

import pytest
from PIL import Image
from tokenizers import Tokenizer, models

from tests.chart.helm import container_of, pod_templates, render, router_template
from tests.chart.kubelet import ScriptedContainer, loopback_values, resolve
from tests.chart.router_pod import RouterPod, loopback_router

MODEL = "org/private"
TOKEN = {"secrets": {"hubToken": {"name": "hub", "key": "private-token"}}}
TEMPLATE = "{% for m in messages %}<|vision_start|><|image_pad|><|vision_end|>{% endfor %}"


@pytest.fixture
def hub():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append((self.path, self.headers["Authorization"]))
            self.send_error(404)

        def do_CONNECT(self):
            self.do_GET()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def write_vision_model(folder):
    """What a router reads of a Qwen3-VL, and what a scripted scheduler needs."""
    folder.mkdir(parents=True)
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(900)}, "w0"))
    tokenizer.add_special_tokens(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    marks = {"vision_start_token_id": 900, "image_token_id": 901, "vision_end_token_id": 902}
    size = {"shortest_edge": 64 * 64, "longest_edge": 64 * 64}
    files = {
        "config.json": {"model_type": "qwen3_vl", **marks},
        "preprocessor_config.json": {"patch_size": 16, "merge_size": 2, "size": size},
        "script-0.json": {},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


@pytest.fixture(scope="module")
def served(cluster, tmp_path_factory):
    """The values of a running server, whose model has a name that is no folder to the router."""
    directory = tmp_path_factory.mktemp("private")
    write_vision_model(directory / MODEL)
    values = {**loopback_values(), **TOKEN, "model": MODEL, "router": loopback_router()}
    cluster.install("private", **values)
    [template] = pod_templates(render("private", **values))
    flags = ("--model-path", MODEL, "--vision")
    with ScriptedContainer(directory, template, *flags, cwd=directory) as server:
        server.wait_ready()
        cluster.add_pod(template, "private-0", "127.0.0.1")
        yield values


def image_chat():
    picture = io.BytesIO()
    Image.new("RGB", (256, 256)).save(picture, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}]
    messages = [{"role": "user", "content": content}]
    return {"model": "scripted", "messages": messages, "max_tokens": 2}


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"extraEnv": [{"name": "HF_ENDPOINT", "value": "https://hub.invalid"}]},
        {"extraEnv": [{"name": name, "value": "x"} for name in ("HTTPS_PROXY", "SSL_CERT_FILE")]},
        {"extraEnvFrom": [{"configMapRef": {"name": "hub"}}]},
    ],
)
def test_the_router_has_no_token_however_the_servers_reach_their_hub(values):
    objects = render(**TOKEN, **values, router={"enabled": True})
    router = router_template(objects)
    assert resolve(*pod_templates(objects), lambda name, key: key)[1]["HF_TOKEN"]
    assert "private-token" not in str(router)
    assert "envFrom" not in container_of(router)


def test_it_asks_no_hub_and_a_server_gives_it_all_that_an_image_needs(
    cluster, served, hub, tmp_path
):
    template = router_template(render("private", **served))
    watched = {"HF_ENDPOINT": hub.url, "ALL_PROXY": hub.url, "NO_PROXY": "127.0.0.1"}
    with RouterPod(tmp_path, cluster, template, image_env=watched) as router:
        router.wait_for("readiness")
        usage = router.ask("/v1/chat/completions", image_chat())["usage"]
    # Shrunk to the model's 64 pixels a side, the image is four tokens, between two marks.
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (6, 2)
    assert hub.requests == []


def test_a_hub_that_is_named_for_the_router_gets_the_token(cluster, served, hub, tmp_path):
    named = loopback_router(extraEnv=[{"name": "HF_ENDPOINT", "value": hub.url}])
    template = router_template(render("private", **{**served, "router": named}))
    with RouterPod(tmp_path, cluster, template) as router:
        router.wait_for("readiness")
    assert set(hub.requests) == {(f"/api/models/{MODEL}/revision/main", "Bearer private-token")}
