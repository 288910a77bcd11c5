"""Under --log-format json, gives SGLang's own records their level, and keeps a traceback whole."""

import logging
from typing import Any

from smg_grpc_servicer.logs.lines import JsonFormatter
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.sglang.patches.patching import wrap


def follow_log_format(settings: Settings, process: str) -> None:
    if settings.log_format != "json" or not settings.patches["json_logs"]:
        return

    # SGLang sets up the root logger anew in each process, some of them more than once.
    @wrap(logging, "basicConfig")
    def then_format(configure: Any, **options: Any) -> None:
        configure(**options)
        for handler in logging.getLogger().handlers:
            handler.setFormatter(JsonFormatter(process))
