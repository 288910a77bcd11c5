"""One SubscribeKvEvents call: pages from the request manager, with load records between them."""

import asyncio
import time
from collections.abc import Callable

from smg_grpc_proto.generated import common_pb2 as pb

from smg_grpc_servicer.ipc.calls import KvBatch, ReadKvEvents, SeekKvEvents
from smg_grpc_servicer.ipc.manager_client import ManagerClient
from smg_grpc_servicer.ipc.reports import Bulletin
from smg_grpc_servicer.kv.load_records import LoadRecords
from smg_grpc_servicer.rpc.health_service import Context

_LOOK_AT_LOADS_EVERY = 0.1


async def stream_kv_events(
    request: pb.SubscribeKvEventsRequest,
    context: Context,
    manager: ManagerClient,
    bulletin: Callable[[], Bulletin],
    translate: Callable[[KvBatch], pb.KvEventBatch],
) -> None:
    page = await manager.call(SeekKvEvents(request.start_sequence_number))
    # The router gives up on a subscription that has sent no headers within 2 s.
    await context.send_initial_metadata(())
    records = LoadRecords(before_first_batch=request.load_records_before_first_batch)
    while True:
        for batch in map(translate, page.kv_batches):
            records.attach(batch, bulletin(), time.monotonic())
            await context.write(batch.SerializeToString())
        reading = asyncio.ensure_future(manager.call(ReadKvEvents(page.kv_position)))
        try:
            while not reading.done():
                for batch in records.due(bulletin(), time.monotonic()):
                    batch.timestamp = time.time()
                    await context.write(batch.SerializeToString())
                await asyncio.wait([reading], timeout=_LOOK_AT_LOADS_EVERY)
        finally:
            reading.cancel()
        page = reading.result()
