"""SGLang's weight cache daemon, which keeps the weights on the GPUs while engines come and go.

An engine that finds no daemon loads a second copy from the disk. So the supervisor starts none
before the daemon has said that it is ready.
"""

import functools
import importlib
import os
import threading
import time
from pathlib import Path
from typing import Any

from smg_grpc_servicer.errors import one_line
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.reports import EngineFailure, WeightsCached
from smg_grpc_servicer.manager.notify import notify
from smg_grpc_servicer.sglang.model import Model
from smg_grpc_servicer.sglang.patches.inner_sockets import keep_inner_sockets_local
from smg_grpc_servicer.sglang.patches.patching import replace, require
from smg_grpc_servicer.sglang.versions import import_sglang
from smg_grpc_servicer.weights.survey import as_loaded

HAS_FAILED = "SGLang's weight cache daemon has failed"
_MODULE = "sglang.srt.weight_cache.daemon"
_READY_SUFFIX = ".ready"
_LOOK_EVERY = 0.2
# The startup probe bounds a load, and the --restart-timeout.
_FOR_EVER = 10**9


def name_its_files(instance: Instance) -> None:
    """By default they are in /tmp, where those of an earlier container would pass for live ones."""
    if instance.settings.weight_cache_mode == "daemon":
        template = os.path.join(instance.runtime_dir, "{device_uuid}")
        os.environ.setdefault("SGLANG_WEIGHT_CACHE_SOCKET_TEMPLATE", template)
        os.environ["SGLANG_WEIGHT_CACHE_READY_TEMPLATE"] = template + _READY_SUFFIX


def run(instance: Instance, server_args: Any, model: Model) -> None:
    folder, before = Path(instance.runtime_dir), model.survey()
    for stale in folder.glob(f"*{_READY_SUFFIX}"):
        stale.unlink()

    def tell_when_ready() -> None:
        while len(list(folder.glob(f"*{_READY_SUFFIX}"))) < model.args.tp_size * model.args.pp_size:
            time.sleep(_LOOK_EVERY)
        notify(instance, WeightsCached(as_loaded(before, model.survey())))

    threading.Thread(target=tell_when_ready, daemon=True).start()
    daemon = importlib.import_module(_MODULE)
    replace(daemon, "run_weight_cache_daemon", functools.partial(_run_one_rank, instance))
    require(daemon, "launch_weight_cache_daemons")(server_args, timeout=_FOR_EVER)


def _run_one_rank(instance: Instance, server_args: Any, *args: Any) -> None:
    """In a process of its own, where the module is as SGLang has it."""
    sgl = import_sglang()
    sgl.load_plugins()
    if instance.settings.patches["inner_sockets"]:
        keep_inner_sockets_local(sgl.resolving_view(server_args))
    try:
        importlib.import_module(_MODULE).run_weight_cache_daemon(server_args, *args)
    except Exception as error:
        # SGLang's launcher would tell only the exit code.
        notify(instance, EngineFailure(f"{HAS_FAILED}: {one_line(error)}"))
        raise
