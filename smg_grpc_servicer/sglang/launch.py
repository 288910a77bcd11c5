"""Starts the schedulers, in the steps of SGLang's own `Engine._launch_subprocesses`."""

import contextlib
import logging
import os
import signal
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

from smg_grpc_servicer.errors import FatalError, one_line
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.reports import EngineFailure, EngineProcess, ReadingFiles
from smg_grpc_servicer.manager.notify import notify
from smg_grpc_servicer.sglang import (
    arguments,
    cpu,
    flag_policy,
    needed_flags,
    spare_plan,
    versions,
    weight_cache,
)
from smg_grpc_servicer.sglang.controller_process import CONTROLLER_NAME, ControllerMain
from smg_grpc_servicer.sglang.engine import SglangEngine
from smg_grpc_servicer.sglang.model import Model
from smg_grpc_servicer.sglang.patches import load_samples
from smg_grpc_servicer.sglang.patches.device_memory import read_sizes_without_a_context
from smg_grpc_servicer.sglang.patches.inner_sockets import keep_kv_events_local
from smg_grpc_servicer.sglang.patches.json_logs import follow_log_format
from smg_grpc_servicer.sglang.patches.patching import replace
from smg_grpc_servicer.sglang.patches.prefill_restarts import fail_heartbeats
from smg_grpc_servicer.sglang.patches.special_tokens import read_special_tokens
from smg_grpc_servicer.sglang.scheduler_process import SchedulerMain
from smg_grpc_servicer.sglang.seam import Sglang
from smg_grpc_servicer.shm.semaphores import name_semaphores_after
from smg_grpc_servicer.standby.handover import is_standby, wait_for_handover
from smg_grpc_servicer.standby.importing import resume_collections
from smg_grpc_servicer.standby.spares import Spares
from smg_grpc_servicer.standby.variables import with_variables
from smg_grpc_servicer.weights.survey import as_loaded

logger = logging.getLogger(__name__)

_SIGQUIT = "a scheduler or the data-parallel controller gave up, and sent SIGQUIT; see its log"


def launch(instance: Instance) -> SglangEngine:
    version = _prepare_process(instance)
    spares = spare_plan.start_spares(instance, version)
    sgl, server_args = _import_and_parse(instance, spares.note_imports)
    with _as_fatal(f"SGLang cannot start with model {server_args.model_path}"):
        if not is_standby():
            versions.prefetch_weights(server_args)
        _configure(sgl, server_args, instance, version)
        model = Model(sgl, server_args, version)
        if is_standby():
            model.load_preprocessors()
        handover = wait_for_handover(instance, spares.wait_for_answers if is_standby() else None)
        if is_standby():
            versions.prefetch_weights(server_args)
        files = handover.cached or model.survey()
        notify(instance, ReadingFiles(files))
        is_prefill = model.args.disaggregation_mode == "prefill"
        tells_peers = is_prefill and instance.settings.patches["prefill_restarts"]
        noticed_at = fail_heartbeats(sgl) if handover.is_restart and tells_peers else 0.0
        port_args, launched = _start_schedulers(sgl, server_args, instance, spares)
        engine = SglangEngine(sgl, model, port_args, instance)
        logger.info("loading %s", model.args.served_model_name)
        if not is_standby():
            model.load_preprocessors()
        launched.wait_for_ready()
        model.special_tokens = read_special_tokens(instance.runtime_dir)
        loaded = handover.cached or as_loaded(files, model.survey())
        engine.finish_loading(launched.scheduler_infos[0], loaded)
    time.sleep(max(0.0, noticed_at - time.monotonic()))
    return engine


def cache_weights(instance: Instance) -> None:
    """Runs SGLang's weight cache daemon, for as long as that lasts."""
    version = _prepare_process(instance)
    sgl, server_args = _import_and_parse(instance, lambda but: None)
    with _as_fatal(weight_cache.HAS_FAILED):
        _configure(sgl, server_args, instance, version)
        weight_cache.run(instance, server_args, Model(sgl, server_args, version))


def _prepare_process(instance: Instance) -> str:
    """Returns SGLang's version."""
    flag_policy.refuse_rust_server(os.environ)
    version = versions.installed_version()
    versions.warn_if_untested(version)
    logger.info("importing SGLang %s", version)
    name_semaphores_after(instance.id)
    weight_cache.name_its_files(instance)
    return version


def _import_and_parse(
    instance: Instance, note_imports: Callable[[Collection[str]], None]
) -> tuple[Sglang, Any]:
    settings = instance.settings
    if settings.engine_args_fd is None:
        cpu_flags = cpu.choose_cpu_flags(arguments.given_flags(settings))
    # This process runs no model. SGLang's decorators would import 45 MiB of torch's compiler.
    with with_variables({cpu.NO_COMPILER: os.environ.get(cpu.NO_COMPILER, "1")}):
        sgl = versions.import_sglang()
    resume_collections()
    sgl.load_plugins()
    note_imports(("SGLANG_PLATFORM",))
    if settings.patches["device_memory"]:
        read_sizes_without_a_context(sgl)
    with _as_fatal("SGLang cannot start with these arguments"):
        if settings.engine_args_fd is None:
            return sgl, arguments.parse_args(sgl, instance, cpu_flags)
        return sgl, arguments.load_parsed_args(settings.engine_args_fd)


@contextlib.contextmanager
def _as_fatal(doing: str) -> Iterator[None]:
    # SGLang reports bad arguments with asserts and with errors of many libraries.
    try:
        yield
    except FatalError:
        raise
    except Exception as error:
        logger.debug(doing, exc_info=True)
        raise FatalError(f"{doing}: {one_line(error)}") from error


def _configure(sgl: Sglang, server_args: Any, instance: Instance, version: str) -> None:
    follow_log_format(instance.settings, "manager")
    sgl.configure_logger(server_args)
    flag_policy.check_flags(sgl, server_args)
    flag_policy.check_restarts(server_args, instance.settings)
    cpu.share_cores(server_args)
    server_args.resolve_once()
    flag_policy.check_speculation(sgl.resolving_view(server_args))
    needed_flags.add_needed_flags(sgl, server_args)
    if instance.settings.patches["inner_sockets"]:
        keep_kv_events_local(sgl, server_args)
    cpu.turn_compiling_off(sgl.resolving_view(server_args))
    sgl._set_envs_and_config(server_args)
    # SGLang's handler kills the process tree, and the cause with it.
    signal.signal(signal.SIGQUIT, lambda number, frame: notify(instance, EngineFailure(_SIGQUIT)))
    server_args.check_server_args()
    versions.resolve_parsers(sgl, server_args, version)
    sgl.publish(server_args, role="tokenizer")


def _start_schedulers(
    sgl: Sglang, server_args: Any, instance: Instance, spares: Spares
) -> tuple[Any, Any]:
    main, controller = SchedulerMain(instance, tempfile.gettempdir()), ControllerMain(instance)
    replace(sgl.engine, "run_data_parallel_controller_process", controller)
    starter = spares.in_place_of_multiprocessing(
        lambda target: "controller" if target is controller else "scheduler"
    )
    replace(sgl.engine, "mp", starter)
    load_samples.leave_collecting_to_the_front_end(sgl.load_snapshot)
    load_samples.keep_added_fields(sgl)
    # SGLang's sockets take pickles. This puts them in our private directory.
    os.environ["TMPDIR"] = tempfile.tempdir = instance.engine_dir
    try:
        port_args = sgl.PortArgs.init_new(server_args)
        replace(port_args, "instance_id", instance.id)
        launched, processes = sgl.Engine._launch_scheduler_processes(server_args, port_args, main)
    finally:
        os.environ["TMPDIR"] = tempfile.tempdir = main.temp_dir
    spare_plan.finish_starting(instance, spares, "manager")
    # Each scheduler names itself once it has imported SGLang; until then it is watched by pid.
    for position, process in enumerate(processes):
        if position == 0 and versions.dp_rank_count(sgl) > 1:
            notify(instance, EngineProcess("controller", CONTROLLER_NAME, process.pid))
        else:
            notify(instance, EngineProcess("scheduler", "scheduler", process.pid))
    return port_args, launched
