import asyncio
import functools
import gc

import pytest

from smg_grpc_servicer.worker.eager_writer import EagerWriter, try_eager_writes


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


async def test_the_installed_grpcio_passes_the_trial(monkeypatch, caplog):
    monkeypatch.setattr(EagerWriter, "works", None)
    await try_eager_writes()
    assert (EagerWriter.works, caplog.records) == (True, [])


async def needs_a_task(write, message):
    async with asyncio.timeout(60):
        await write(message)


async def yields_no_future(write, message):
    await asyncio.sleep(0)
    await write(message)


async def sends_in_its_second_step(write, message):
    await asyncio.sleep(0.001)
    await write(message)


async def loses_a_message(write, message):
    if message != b"2":
        await write(message)


@pytest.mark.parametrize(
    "other", [needs_a_task, yields_no_future, sends_in_its_second_step, loses_a_message]
)
async def test_a_grpcio_that_writes_otherwise_fails_the_trial(monkeypatch, caplog, other):
    init = EagerWriter.__init__
    monkeypatch.setattr(
        EagerWriter, "__init__", lambda self, write: init(self, functools.partial(other, write))
    )
    monkeypatch.setattr(EagerWriter, "works", None)
    monkeypatch.setattr("smg_grpc_servicer.worker.eager_writer._TRIAL_SECONDS", 0.5)
    await try_eager_writes()
    assert EagerWriter.works is False
    assert ["eager writes fail" in message for message in caplog.messages] == [True]
