"""Writes to a gRPC stream from a plain callback.

Awaiting a write wakes a task twice for each token: to start it, and when it is done. Here the
write's coroutine is stepped by hand, and its end is noticed only when the next one is due.

That rests on what grpcio does not promise: that a write needs no task, sends in its first step and
waits only for futures. So a worker tries it on the installed grpcio before it relies on it.
"""

import asyncio
import logging
import secrets
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, ClassVar

import grpc

from smg_grpc_servicer.errors import one_line

logger = logging.getLogger(__name__)

Write = Callable[[bytes], Coroutine[Any, Any, None]]

# Only a grpcio that fails the trial, or a starved process, takes more than milliseconds.
_TRIAL_SECONDS = 5.0


class EagerWriter:
    __slots__ = ("_awaited", "_error", "_running", "_write")

    # None until `try_eager_writes` has found out.
    works: ClassVar[bool | None] = None
    _running: Coroutine[Any, Any, None]

    def __init__(self, write: Write) -> None:
        self._write = write
        self._awaited: asyncio.Future[Any] | None = None
        self._error: Exception | None = None

    def is_idle(self) -> bool:
        """False while a write is under way, and for good once one has failed."""
        while self._awaited is not None and self._awaited.done():
            self._step()
        return self._awaited is None and self._error is None

    def start(self, message: bytes) -> None:
        """Only while idle, since gRPC takes one write at a time. `flush` raises any failure."""
        self._running = self._write(message)
        self._step()

    async def flush(self) -> None:
        while not self.is_idle():
            if self._awaited is None:
                assert self._error is not None
                raise self._error
            await _hand_to_task(self._awaited)

    def close(self) -> None:
        """Abandon the write under way, as cancelling a task that awaited it would."""
        if self._awaited is not None:
            if not self._awaited.cancel() and not self._awaited.cancelled():
                self._awaited.exception()  # Or asyncio logs it as never retrieved.
            self._running.close()
        self._awaited = self._error = None

    def _step(self) -> None:
        self._awaited = None
        try:
            awaited = self._running.send(None)
            if not isinstance(awaited, asyncio.Future):
                # Nothing would wake us for it, and the next write must not overtake this one.
                self._running.close()
                raise TypeError(f"a write has yielded {awaited!r}, and not a future")
            self._awaited = awaited
        except StopIteration:
            pass
        except Exception as error:  # noqa: BLE001 - it belongs to this stream's handler
            self._error = error


async def try_eager_writes() -> None:
    """Set `EagerWriter.works`, by one short call to a server within this process."""
    if EagerWriter.works is not None:
        return
    try:
        await _Trial().run()
        EagerWriter.works = True
    except Exception as error:  # noqa: BLE001 - whatever went wrong, plain writes do not need it
        EagerWriter.works = False
        logger.warning(
            "tokens cost more CPU with grpcio %s, on which eager writes fail: %s",
            *(grpc.__version__, one_line(error)),
        )


class _Trial:
    """Writes as a stream does: from callbacks, then a flush, then a plain write."""

    def __init__(self) -> None:
        self._received: list[bytes] = []
        self._has_received = asyncio.Event()

    async def run(self) -> None:
        address = f"unix-abstract:smg-servicer-trial-{secrets.token_hex(8)}"
        handlers: dict[str, Any] = {"Write": grpc.stream_stream_rpc_method_handler(self._answer)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Trial", handlers)])
        server.add_insecure_port(address)
        await server.start()
        try:
            async with grpc.aio.insecure_channel(address) as channel:
                call: Any = channel.unary_stream("/Trial/Write")
                async for message in call(b"", timeout=_TRIAL_SECONDS):
                    self._received.append(message)
                    self._has_received.set()
        except grpc.aio.AioRpcError as error:
            raise RuntimeError(error.details()) from None
        finally:
            await server.stop(None)
        if self._received != [b"1", b"2", b"3"]:
            raise RuntimeError(f"the messages 1, 2 and 3 arrived as {self._received}")

    async def _answer(self, requests: object, context: Any) -> None:
        writer = EagerWriter(context.write)
        try:
            await _outside_any_task(writer.start, b"1")
            if writer._error is None:
                # It has to arrive without another step, or each token would wait for the next.
                await self._has_received.wait()
            await writer.flush()
            await _outside_any_task(writer.start, b"2")
            await writer.flush()
            await context.write(b"3")
        except Exception as error:  # noqa: BLE001 - gRPC would log it with a traceback
            context.set_code(grpc.StatusCode.INTERNAL)
            context.set_details(one_line(error))
        finally:
            writer.close()


async def _outside_any_task(start: Callable[[bytes], None], message: bytes) -> None:
    asyncio.get_running_loop().call_soon(start, message)
    await asyncio.sleep(0)


@types.coroutine
def _hand_to_task(future: asyncio.Future[Any]) -> Generator[Any, None, None]:
    """The write is already awaiting this future, and asyncio refuses a second `await` of it."""
    yield future
