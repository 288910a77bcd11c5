import asyncio
import gc

import uvloop

from smg_grpc_servicer.ipc.link import Link, connect, frame, listen
from smg_grpc_servicer.ipc.reports import Failure


def test_messages_survive_any_split():
    messages = [Failure(""), Failure("x" * 300), Failure("y")]
    data = b"".join(map(frame, messages))
    for size in (1, 3, 100, len(data)):
        received = []
        link = Link(Failure, lambda link, message, into=received: into.append(message), print)
        for start in range(0, len(data), size):
            link.data_received(data[start : start + size])
        assert received == messages


def test_a_listener_survives_a_garbage_collection(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("link") / "s")

    async def exchange():
        received = asyncio.Queue()

        def make_link():
            return Link(
                Failure, lambda link, message: received.put_nowait(message), lambda link: None
            )

        await listen(path, make_link)
        gc.collect()
        (await connect(path, make_link())).send(Failure("heard"))
        return await received.get()

    assert uvloop.run(exchange()) == Failure("heard")
