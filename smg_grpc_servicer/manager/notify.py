"""Tells the supervisor something from code that has no event loop, in any of the processes."""

import socket

from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.link import frame
from smg_grpc_servicer.ipc.reports import FromEngine
from smg_grpc_servicer.standby.handover import own_run


def notify(instance: Instance, message: FromEngine) -> None:
    message.run = own_run()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(instance.supervisor_socket)
        connection.sendall(frame(message))
