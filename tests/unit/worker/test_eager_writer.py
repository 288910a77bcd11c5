import asyncio
import gc

import pytest

from smg_grpc_servicer.worker.eager_writer import EagerWriter


class Wire:
    """Like gRPC's write: it starts at once, and ends when its future does."""

    def __init__(self):
        self.started, self.ended = [], []

    async def write(self, message):
        self.started.append(message)
        self.future = asyncio.get_running_loop().create_future()
        await self.future
        self.ended.append(message)


@pytest.fixture
def wire():
    return Wire()


@pytest.fixture
def writer(wire):
    return EagerWriter(wire.write)


async def test_writes_start_and_end_without_a_turn_of_the_loop(wire, writer):
    for message in (b"a", b"b"):
        writer.start(message)
        assert (wire.started[-1], writer.is_idle()) == (message, False)
        wire.future.set_result(None)
        assert writer.is_idle()
    assert wire.ended == [b"a", b"b"]


async def test_flush_waits_for_the_write_under_way(wire, writer):
    writer.start(b"a")
    asyncio.get_running_loop().call_soon(wire.future.set_result, None)
    await writer.flush()
    assert wire.ended == [b"a"]


@pytest.mark.parametrize("noticed_first", [False, True])
async def test_a_failure_is_raised_by_flush_alone(wire, writer, noticed_first):
    writer.start(b"a")
    if noticed_first:
        wire.future.set_exception(BrokenPipeError())
        assert not writer.is_idle()
    else:
        asyncio.get_running_loop().call_soon(wire.future.set_exception, BrokenPipeError())
    with pytest.raises(BrokenPipeError):
        await writer.flush()


async def test_a_cancelled_flush_cancels_the_write(wire, writer):
    writer.start(b"a")
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await writer.flush()
    assert wire.future.cancelled()
    writer.close()
    assert wire.ended == []


async def test_closing_after_a_failure_logs_nothing(wire, writer, caplog):
    writer.start(b"a")
    wire.future.set_exception(BrokenPipeError())
    writer.close()
    del wire.future
    gc.collect()
    assert caplog.records == []


async def test_a_write_that_yields_no_future_fails_its_stream_and_drops_nothing_in_silence():
    async def write(message):
        await asyncio.sleep(0)

    writer = EagerWriter(write)
    writer.start(b"a")
    assert not writer.is_idle()
    with pytest.raises(TypeError, match="not a future"):
        await writer.flush()
