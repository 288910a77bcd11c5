"""The metrics port, with real sockets and without a server behind it."""

import asyncio
import http.client
import json
import secrets
import socket
import threading

import pytest
from prometheus_client.core import GaugeMetricFamily

from smg_grpc_servicer.ipc.calls import Cordon, Result
from smg_grpc_servicer.rpc.http import HttpPort
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.supervisor.routes import Routes

POST = b"POST /cordon HTTP/1.1\r\nHost: x\r\n"
LARGE = bytes(8 << 20)


class Port:
    def __init__(self):
        self.performed, self.scrapes = [], 0
        self.is_scraping, self.may_scrape = threading.Event(), threading.Event()
        self.may_scrape.set()
        self.call_takes = 0

    async def perform(self, operation):
        await asyncio.sleep(self.call_takes)
        self.performed.append(operation)
        return Result(success=True, message="cordoned")

    def engine_metrics(self):
        self.scrapes += 1
        self.is_scraping.set()
        assert self.may_scrape.wait(30)
        return [GaugeMetricFamily("engines", "", 2)]

    async def ask(self, *request, **options):
        def ask():
            client = http.client.HTTPConnection("127.0.0.1", self.number, timeout=30)
            client.request(*request, **options)
            with client.getresponse() as response:
                return response.status, response.read().decode()

        return await asyncio.to_thread(ask)

    async def send(self, raw):
        def send():
            with socket.create_connection(("127.0.0.1", self.number), 30) as client:
                client.sendall(raw)
                return client.makefile("rb").read()

        return await asyncio.to_thread(send)


@pytest.fixture
async def port(caplog):
    port, own = Port(), [GaugeMetricFamily("ours", "", 1)]
    routes = Routes(Settings(open_admin=True), lambda: own, port.engine_metrics, port.perform)
    server = HttpPort(routes.application, f"\0smg-test-{secrets.token_hex(8)}")
    port.number = await server.open("127.0.0.1", 0)
    yield port
    await server.close()
    assert caplog.get_records("call") == []


async def test_a_scrape_has_both_kinds_of_series_and_other_paths_get_a_hint(port):
    status, text = await port.ask("GET", "/metrics?name[]=x")
    assert (status, "ours 1.0" in text, "engines 2.0" in text) == (200, True, True)
    for path in ("/", "/cordon", "/metrics/"):
        assert await port.ask("GET", path) == (404, "Try /metrics.\n")
    status, text = await port.ask("POST", "/metrics")
    assert (status, text[:30]) == (404, "Try one of /cordon, /uncordon,")


async def test_a_chunked_body(port):
    status, _ = await port.ask("POST", "/cordon", iter([b'{"reason"', b': "why"}']))
    assert (status, port.performed) == (200, [Cordon(reason="why")])


@pytest.mark.parametrize("frame", [bytes, lambda body: iter([body])], ids=["sized", "chunked"])
async def test_the_limit_of_a_body(port, frame):
    assert (await port.ask("POST", "/cordon", frame(b"{}".ljust(1 << 16))))[0] == 200
    for body in (b"{}".ljust((1 << 16) + 1), LARGE):
        status, text = await port.ask("POST", "/cordon", frame(body))
        assert (status, json.loads(text)["message"]) == (
            400,
            "the body may have at most 65536 bytes",
        )
    assert (await port.ask("POST", "/nowhere", frame(LARGE)))[0] == 404
    assert len(port.performed) == 1


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: " + b"9" * 5000 + b"\r\n\r\n",
        b"Content-Length: -1\r\n\r\n",
        b"Content-Length: 8000000\r\nExpect: 100-continue\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\nnonsense\r\n",
        b"Long: " + LARGE.replace(b"\0", b"x"),
    ],
    ids=["5,000 digits", "negative", "announced", "bad chunk", "endless head"],
)
async def test_a_malformed_request_is_refused_and_not_logged(port, rest):
    assert (await port.send(POST + rest)).startswith(b"HTTP/1.1 400 ")
    assert port.performed == []


async def test_a_client_that_falls_silent_is_let_go_and_a_long_call_is_not(port, monkeypatch):
    monkeypatch.setattr("smg_grpc_servicer.rpc.http.CLIENT_PATIENCE", 0.5)
    port.call_takes = 1
    in_the_head, in_the_body, whole = await asyncio.gather(
        port.send(POST), port.send(POST + b"Content-Length: 9\r\n\r\n{"), port.send(POST + b"\r\n")
    )
    assert (in_the_head, whole[:12]) == (b"", b"HTTP/1.1 200")
    assert b"did not arrive within 0.5 s" in in_the_body


async def test_a_slow_scrape_holds_up_no_admin_call_and_abandoned_ones_are_not_made(port):
    port.may_scrape.clear()
    slow = asyncio.create_task(port.ask("GET", "/metrics"))
    assert await asyncio.to_thread(port.is_scraping.wait, 30)
    for _ in range(10):
        with socket.create_connection(("127.0.0.1", port.number), 30) as client:
            client.sendall(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n")
            client.shutdown(socket.SHUT_WR)
            assert await asyncio.to_thread(client.recv, 1) == b""
    assert (await port.ask("POST", "/cordon"))[0] == 200
    port.may_scrape.set()
    assert ((await slow)[0], (await port.ask("GET", "/metrics"))[0]) == (200, 200)
    assert port.scrapes == 2


async def test_a_port_that_is_taken(port):
    with pytest.raises(OSError, match="in use"):
        await HttpPort(None, f"\0smg-test-{secrets.token_hex(8)}").open("127.0.0.1", port.number)
