import asyncio
import gc
import socket

import uvloop

from smg_grpc_servicer.ipc.link import Link, connect, frame, listen
from smg_grpc_servicer.ipc.reports import WorkerFailure


def test_messages_survive_any_split():
    messages = [WorkerFailure(""), WorkerFailure("x" * 300), WorkerFailure("y")]
    data = b"".join(map(frame, messages))
    for size in (1, 3, 100, len(data)):
        received = []
        link = Link(WorkerFailure, lambda link, message, into=received: into.append(message), print)
        for start in range(0, len(data), size):
            link.data_received(data[start : start + size])
        assert received == messages


def test_a_listener_survives_a_garbage_collection(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("link") / "s")

    async def exchange():
        received = asyncio.Queue()

        def make_link():
            return Link(
                WorkerFailure, lambda link, message: received.put_nowait(message), lambda link: None
            )

        await listen(path, make_link)
        gc.collect()
        (await connect(path, make_link())).send(WorkerFailure("heard"))
        return await received.get()

    assert uvloop.run(exchange()) == WorkerFailure("heard")


async def test_a_peer_that_does_not_read_is_given_up_at_a_bound(tmp_path, monkeypatch):
    monkeypatch.setattr("smg_grpc_servicer.ipc.link.MOST_BACKLOG_BYTES", 1 << 20)
    closed, backlogs = asyncio.Event(), []
    with socket.socket(socket.AF_UNIX) as deaf:
        deaf.bind(str(tmp_path / "deaf"))
        deaf.listen()
        link = await connect(
            str(tmp_path / "deaf"), Link(WorkerFailure, print, lambda _: closed.set())
        )
        for _ in range(100):
            link.send(WorkerFailure("x" * 100_000))
            backlogs.append(link.backlog)
        await closed.wait()
    assert 1 << 20 < max(backlogs) < 1 << 21
