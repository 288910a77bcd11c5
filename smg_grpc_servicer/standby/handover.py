"""A request manager's wait until no other engine exists. A standby spends its life in it."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable

from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.link import connect_blocking, frame, read_frame
from smg_grpc_servicer.ipc.reports import AwaitingHandover, Handover, TookOver
from smg_grpc_servicer.logs.lines import configure_logging

STANDBY_ARGUMENT = "standby"
WEIGHT_CACHE_ARGUMENT = "weight-cache"
# Every process of an engine inherits it.
RUN_VARIABLE = "SMG_ENGINE_RUN"
# The weight cache daemon belongs to no run.
WEIGHT_CACHE_RUN = -1


def is_standby() -> bool:
    return STANDBY_ARGUMENT in sys.argv[2:]


def own_run() -> int:
    return int(os.environ[RUN_VARIABLE])


def wait_for_handover(instance: Instance, ask_spares: Callable[[], None] | None) -> Handover:
    """`ask_spares` blocks while one of them is frozen, and the supervisor then hears nothing."""
    ask_spares = ask_spares or (lambda: None)
    ask_spares()
    with connect_blocking(instance.supervisor_socket) as connection:
        while not _is_answered(connection, instance.settings.stall_timeout / 4):
            ask_spares()
        with connection.makefile("rb") as answers:
            handover: Handover = read_frame(answers, Handover)
        ask_spares()
        connection.sendall(frame(TookOver(run=own_run())))
    configure_logging("manager", instance.settings.log_level, instance.settings.log_format)
    return handover


def _is_answered(connection: socket.socket, seconds: float) -> bool:
    connection.sendall(frame(AwaitingHandover(os.getpid())))
    connection.settimeout(seconds)
    try:
        with contextlib.suppress(TimeoutError):
            connection.recv(1, socket.MSG_PEEK)
            return True
        return False
    finally:
        connection.settimeout(None)
