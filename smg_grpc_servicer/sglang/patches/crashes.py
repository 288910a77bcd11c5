"""Tells the supervisor why an engine process gave up.

SGLang logs the cause, sends its parent SIGQUIT, and may then stay alive or exit with 0. Its log
is the only place to see the cause. Should the wording change, the SIGQUIT still ends the server.
"""

import logging
import sys

from smg_grpc_servicer.errors import one_line
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.reports import EngineFailure
from smg_grpc_servicer.manager.notify import notify


class CrashReporter(logging.Handler):
    def __init__(self, instance: Instance, process_name: str) -> None:
        super().__init__(logging.ERROR)
        self._instance = instance
        self._process_name = process_name

    def listen_to(self, *modules: str) -> None:
        for module in modules if self._instance.settings.patches["crashes"] else ():
            logging.getLogger(module).addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        headline, error = str(record.msg).partition("\n")[0], sys.exception()
        if error is not None and " hit an exception" in headline:
            cause = f"crashed: {one_line(error)}"
        elif " watchdog timeout " in headline and "soft=False" in headline:
            cause = "finished no step within SGLang's --watchdog-timeout"
        else:
            return
        # The supervisor ends us at once, so the record has to be written first.
        for handler in logging.getLogger().handlers:
            handler.handle(record)
        logging.getLogger(record.name).propagate = False
        notify(self._instance, EngineFailure(f"{self._process_name} {cause}"))
