"""Tells the supervisor something from code that has no event loop, in any of the processes."""

import os
import socket

from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.link import frame
from smg_grpc_servicer.ipc.reports import EngineProcess, Failure


def notify(instance: Instance, message: EngineProcess | Failure) -> None:
    message.group = os.getpgrp()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(instance.supervisor_socket)
        connection.sendall(frame(message))
