import contextlib
import gc
import os
import socket

import grpc
import psutil
import pytest

from smg_grpc_servicer.worker.corks import WORTH_A_CORK, Corks


@pytest.fixture(autouse=True)
def whatever_earlier_tests_have_left_open(monkeypatch):
    monkeypatch.setattr("smg_grpc_servicer.worker.corks._MOST_DESCRIPTORS", 1 << 16)


def is_corked(port):
    """For each connection that the port has accepted."""
    states = []
    for each in psutil.Process().net_connections("tcp"):
        if each.laddr.port == port and each.raddr:
            with socket.socket(fileno=os.dup(each.fd)) as copy:
                states.append(bool(copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_CORK)))
    return sorted(states)


@pytest.fixture
async def grpc_server():
    """Its port, and a function that connects and returns the peer's name at the server."""

    async def name_peer(request, context):
        return context.peer().encode()

    server = grpc.aio.server()
    handlers = {"Peer": grpc.unary_unary_rpc_method_handler(name_peer)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with contextlib.AsyncExitStack() as channels:

        async def connect():
            options = [("grpc.use_local_subchannel_pool", 1)]
            channel = grpc.aio.insecure_channel(f"127.0.0.1:{port}", options)
            await channels.enter_async_context(channel)
            return (await channel.unary_unary("/test/Peer")(b"")).decode()

        yield port, connect
    await server.stop(None)


async def test_only_a_busy_connection_is_corked_and_it_is_never_closed(grpc_server):
    port, connect = grpc_server
    busy, quiet = await connect(), await connect()
    corks = Corks(port)
    with contextlib.ExitStack() as streams:
        for peer in [busy] * WORTH_A_CORK + [quiet] * (WORTH_A_CORK - 1):
            streams.enter_context(corks.stream_to(peer))
        with corks.corked():
            assert is_corked(port) == [False, True]
        assert is_corked(port) == [False, False]
    gc.collect()
    with corks.corked():
        assert is_corked(port) == [False, False]


def test_a_connection_that_closes_under_its_streams_is_no_error():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        corks = Corks(port)
        with socket.create_connection(("127.0.0.1", port)), contextlib.ExitStack() as streams:
            accepted, (host, peer_port) = listener.accept()
            for _ in range(WORTH_A_CORK):
                streams.enter_context(corks.stream_to(f"ipv4:{host}:{peer_port}"))
            with corks.corked():
                assert is_corked(port) == [True]
                accepted.close()
