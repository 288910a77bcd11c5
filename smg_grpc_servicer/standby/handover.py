"""A request manager's wait until no other engine exists. A standby spends its life in it."""

import os
import socket
import sys

from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.link import frame, read_frame
from smg_grpc_servicer.ipc.reports import AwaitingHandover, Handover
from smg_grpc_servicer.logs import configure_logging

STANDBY_ARGUMENT = "standby"
# Every process of an engine inherits it.
RUN_VARIABLE = "SMG_ENGINE_RUN"


def is_standby() -> bool:
    return STANDBY_ARGUMENT in sys.argv[2:]


def own_run() -> int:
    return int(os.environ[RUN_VARIABLE])


def wait_for_handover(instance: Instance) -> Handover:
    handover = _ask(instance.supervisor_socket)
    configure_logging("manager", instance.settings.log_level)
    return handover


def _ask(supervisor_socket: str) -> Handover:
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answers:
        connection.connect(supervisor_socket)
        connection.sendall(frame(AwaitingHandover(own_run())))
        handover: Handover = read_frame(answers, Handover)
    return handover
