"""A request manager's wait for its turn. A standby spends its life in it."""

import functools
import os
import socket
import sys

from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.link import frame, read_frame
from smg_grpc_servicer.ipc.reports import AwaitingHandover, Carryover
from smg_grpc_servicer.logs import configure_logging

STANDBY_ARGUMENT = "standby"


def is_standby() -> bool:
    return STANDBY_ARGUMENT in sys.argv[2:]


def wait_for_handover(instance: Instance) -> Carryover:
    """Returns once no other engine exists. Further calls return at once."""
    carryover = _ask(instance.supervisor_socket)
    configure_logging("manager", instance.settings.log_level)
    return carryover


@functools.cache
def _ask(supervisor_socket: str) -> Carryover:
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answers:
        connection.connect(supervisor_socket)
        connection.sendall(frame(AwaitingHandover(os.getpgrp())))
        carryover: Carryover = read_frame(answers, Carryover)
    return carryover
