"""SubscribeKvEvents calls: pages from the request manager, with load records between them."""

import asyncio
import time
from collections.abc import Callable

from smg_grpc_proto.generated import common_pb2 as pb

from smg_grpc_servicer.ipc.calls import KvBatch, ReadKvEvents, Result, SeekKvEvents
from smg_grpc_servicer.ipc.manager_client import ManagerClient
from smg_grpc_servicer.ipc.reports import Bulletin
from smg_grpc_servicer.kv.load_records import LoadRecords
from smg_grpc_servicer.kv.translation import event_batch
from smg_grpc_servicer.rpc.health_service import Context

_LOOK_AT_LOADS_EVERY = 0.1


class Subscriptions:
    """Subscribers take turns, so that however many there are, tokens wait for one batch at most."""

    def __init__(self, manager: ManagerClient, bulletin: Callable[[], Bulletin]) -> None:
        self._manager = manager
        self._bulletin = bulletin
        self._one_translation = asyncio.Lock()
        self._one_snapshot_chunk = asyncio.Lock()

    async def stream(self, request: pb.SubscribeKvEventsRequest, context: Context) -> None:
        page = await self._manager.call(SeekKvEvents(request.start_sequence_number))
        # The router gives up on a subscription that has sent no headers within 2 s.
        await context.send_initial_metadata(())
        records = LoadRecords(before_first_batch=request.load_records_before_first_batch)
        while True:
            for batch in page.kv_batches:
                await context.write(await self._encoded(batch, records))
            reading = asyncio.ensure_future(self._read(page.kv_position))
            try:
                while not reading.done():
                    for record in records.due(self._bulletin(), time.monotonic()):
                        record.timestamp = time.time()
                        await context.write(record.SerializeToString())
                    await asyncio.wait([reading], timeout=_LOOK_AT_LOADS_EVERY)
            finally:
                reading.cancel()
            page = reading.result()

    async def _read(self, position: int) -> Result:
        if position >= 0:
            return await self._manager.call(ReadKvEvents(position))
        # They share the link with the tokens.
        async with self._one_snapshot_chunk:
            return await self._manager.call(ReadKvEvents(position))

    async def _encoded(self, batch: KvBatch, records: LoadRecords) -> bytes:
        async with self._one_translation:
            await asyncio.sleep(0)
            message = event_batch(batch)
            records.attach(message, self._bulletin(), time.monotonic())
            encoded: bytes = message.SerializeToString()
            return encoded
