"""Lets SGLang parse the flags that are its own."""

import argparse
import contextlib
import io
import os
import pickle
from pathlib import Path
from typing import Any

import yaml

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.flags import parse_switch
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.sglang.seam import Sglang

# We act on these, so SGLang sees one only if it was abbreviated, which we do not recognize.
_OURS_TO_ENFORCE = (
    *("api_key", "admin_api_key", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs"),
    *("ssl_keyfile_password", "enable_ssl_refresh", "skip_server_warmup"),
)


def given_flags(settings: Settings) -> set[str]:
    on_command_line = {word.partition("=")[0] for word in settings.engine_argv}
    return on_command_line | {f"--{key}" for key in settings.engine_config}


def load_parsed_args(fd: int) -> Any:
    """The ServerArgs that `serve_grpc` left, in this same process tree, for us."""
    # Not at the descriptor's own offset, which all of our processes share.
    with os.fdopen(fd, "rb"):
        return pickle.loads(os.pread(fd, os.fstat(fd).st_size, 0))


def parse_args(sgl: Sglang, instance: Instance, defaults: list[str]) -> Any:
    settings = instance.settings
    argv = [*defaults, "--host", settings.host, "--port", str(settings.port)]
    argv += ["--node-rank", str(settings.node_rank), "--log-level", settings.log_level]
    argv += ["--enable-metrics"] if settings.enable_metrics else []
    argv += ["--weight-cache-mode", "client"] if settings.weight_cache_mode != "off" else []
    argv += settings.engine_argv
    complaints = io.StringIO()
    if settings.engine_config:
        argv += ["--config", _config_file(sgl, instance)]
    try:
        with contextlib.redirect_stderr(complaints):
            server_args = sgl.prepare_server_args(argv)
    except SystemExit:
        # The usage text before it lists several hundred flags.
        complaint = complaints.getvalue().rpartition("error: ")[2].strip()
        raise FatalError(f"SGLang refused its flags: {complaint}") from None
    _refuse_abbreviations(server_args, settings)
    return server_args


def _config_file(sgl: Sglang, instance: Instance) -> str:
    """Written once, so that a restart needs no room on the disk."""
    path = Path(instance.runtime_dir, "config.yaml")
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        config = _with_switches(sgl, instance.settings.engine_config)
        draft.write_text(yaml.safe_dump(config, sort_keys=False))
        draft.replace(path)
    return str(path)


def _with_switches(sgl: Sglang, config: dict[str, object]) -> dict[str, object]:
    """Our loader keeps every value as text, and SGLang knows a switch by its value's type."""
    parser = argparse.ArgumentParser()
    sgl.ServerArgs.add_cli_args(parser)
    switches = {name for each in parser._actions if each.nargs == 0 for name in each.option_strings}
    typed = dict(config)
    for key in config:
        if f"--{key}" in switches:
            try:
                typed[key] = parse_switch(str(config[key]))
            except ValueError as error:
                raise FatalError(f"{key} in --config {error}") from None
    return typed


def _refuse_abbreviations(server_args: Any, settings: Settings) -> None:
    missed = [name for name in _OURS_TO_ENFORCE if getattr(server_args, name, None)]
    missed += [
        name
        for name in ("host", "port", "node_rank")
        if getattr(server_args, name) != getattr(settings, name)
    ]
    missed += ["weight_cache_mode"] if server_args.weight_cache_mode == "daemon" else []
    missed += ["tokenizer_worker_num"] if server_args.tokenizer_worker_num != 1 else []
    if missed:
        raise FatalError(f"write --{missed[0].replace('_', '-')} in full")
