"""Tells the supervisor something from code that has no event loop, in any of the processes."""

from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.batch_record import BatchRecord
from smg_grpc_servicer.ipc.link import connect_blocking, frame
from smg_grpc_servicer.ipc.reports import FromEngine, KeepsRecord
from smg_grpc_servicer.standby.handover import own_run


def notify(instance: Instance, message: FromEngine) -> None:
    message.run = own_run()
    with connect_blocking(instance.supervisor_socket) as connection:
        connection.sendall(frame(message))


def open_record(instance: Instance, dp_rank: int | None) -> BatchRecord:
    record = BatchRecord()
    notify(instance, KeepsRecord(record.path, dp_rank))
    return record
