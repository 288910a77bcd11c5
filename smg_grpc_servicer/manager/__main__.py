"""The request manager's process, or the weight cache's. Argument one is the supervisor's pid."""

import asyncio
import contextlib
import logging
import os
import pkgutil
import signal
import sys
import time
from typing import Any

import uvloop
from msgspec.structs import replace

from smg_grpc_servicer.errors import FatalError, one_line
from smg_grpc_servicer.health.time_limits import TimeLimits
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.link import Link, connect_blocking, listen
from smg_grpc_servicer.ipc.reports import (
    EngineFailure,
    EngineLoaded,
    FromEngine,
    FromSupervisor,
    Stop,
    Warmed,
)
from smg_grpc_servicer.logs.lines import configure_logging
from smg_grpc_servicer.logs.outlet import drain_log, never_block_on_stderr
from smg_grpc_servicer.manager.engine import Engine, Launcher
from smg_grpc_servicer.manager.manager import RequestManager
from smg_grpc_servicer.manager.notify import notify
from smg_grpc_servicer.shm import args_segment
from smg_grpc_servicer.signals import leave_ending_to_the_supervisor
from smg_grpc_servicer.standby.handover import WEIGHT_CACHE_ARGUMENT, is_standby, own_run
from smg_grpc_servicer.standby.importing import (
    postpone_collections,
    resume_collections,
    settle_heap,
)
from smg_grpc_servicer.weights.survey import survey

logger = logging.getLogger(__package__)

# After a failure. The supervisor must not see our end before it has read the cause.
_WAIT_TO_BE_ENDED = 1.0


async def serve(instance: Instance, engine: Engine) -> None:
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[None] = loop.create_future()

    def end(_: object = None, context: dict[str, Any] | None = None) -> None:
        if ended.done():
            return
        if context is None:
            ended.set_result(None)
        else:
            ended.set_exception(context.get("exception") or RuntimeError(context["message"]))

    # Output that a failed callback dropped would leave streams waiting on a healthy server.
    loop.set_exception_handler(end)

    def follow(link: Link, order: object) -> None:
        match order:
            case TimeLimits():
                manager.set_control_timeout(order.control)
            case Warmed():
                engine.freeze_heaps()
            case Stop():
                engine.shut_down()

    supervisor = Link(FromSupervisor, follow, end)

    def of_this_run(message: FromEngine) -> FromEngine:
        message.run = own_run()
        return message

    manager = RequestManager(
        engine, instance.settings, lambda ended: supervisor.send(of_this_run(ended))
    )
    connection = connect_blocking(instance.supervisor_socket)
    await loop.create_unix_connection(lambda: supervisor, sock=connection)
    engine.start(manager)
    await listen(instance.manager_socket, manager.accept)
    # Callers know an adapter by its name, as they do one that is loaded later.
    adapters = [
        (replace(each, lora_id=each.lora_name), survey(each.lora_path))
        for each in engine.preloaded_adapters
    ]
    supervisor.send(of_this_run(manager.step()))
    supervisor.send(of_this_run(EngineLoaded(engine.facts, engine.files, adapters)))
    resume_collections()
    settle_heap()

    def report() -> None:
        supervisor.send_unless_backed_up(of_this_run(manager.step()))
        loop.call_later(manager.until_next_report, report)

    report()
    await ended


def main() -> None:
    leave_ending_to_the_supervisor()
    never_block_on_stderr()
    instance = args_segment.read(int(sys.argv[1]))
    # The first engine has given every notice and warning already.
    level = "error" if is_standby() else instance.settings.log_level
    configure_logging("manager", level, instance.settings.log_format)
    try:
        if WEIGHT_CACHE_ARGUMENT in sys.argv[2:]:
            module = instance.settings.engine.partition(":")[0]
            pkgutil.resolve_name(f"{module}:cache_weights")(instance)
        else:
            launch: Launcher = pkgutil.resolve_name(instance.settings.engine)
            uvloop.run(serve(instance, launch(instance)))
    except Exception as error:
        if not isinstance(error, FatalError):
            logger.exception("unexpected error")
        drain_log()
        with contextlib.suppress(OSError):
            notify(instance, EngineFailure(one_line(error)))
            time.sleep(_WAIT_TO_BE_ENDED)
    # The schedulers are in our process group, and an ordinary exit would wait for them.
    os.killpg(0, signal.SIGKILL)


# The second name is this module's in a scheduler or the controller, which import SGLang next.
if __name__ in ("__main__", "__mp_main__"):
    postpone_collections()
if __name__ == "__main__":
    main()
