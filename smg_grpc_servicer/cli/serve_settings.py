"""Settings from the command line, then the --config file, then the environment."""

import argparse
import logging
import os
from collections.abc import Mapping
from typing import Any

from smg_grpc_servicer.errors import NEEDS_ONE_NODE, FatalError
from smg_grpc_servicer.flags import (
    HIDDEN_FLAGS,
    OWN_FLAGS,
    SHARED_FLAGS,
    Flag,
    environment_variable,
    parse_switch,
)
from smg_grpc_servicer.settings import Settings

logger = logging.getLogger(__name__)

_INCUMBENTS_PREFIX = "SMG_SGLANG_SERVICER_"
_FLAGS = (*SHARED_FLAGS, *OWN_FLAGS, *HIDDEN_FLAGS)
# Not --port and --host: Kubernetes sets SMG_SERVICER_PORT beside a Service of that name.
_FROM_ENVIRONMENT = (*OWN_FLAGS, *(flag for flag in SHARED_FLAGS if flag.secret))
_SERVICE_LINKS = ("tcp://", "udp://", "sctp://")
# Commands written for the incumbent have these. SGLang 1.0 would refuse them.
_IMPLIED = ("--smg-grpc-mode", "--grpc-mode")
_MODEL_FLAGS = ("--model-path", "--model")


def parse_settings(
    parser: argparse.ArgumentParser, argv: list[str], environment: Mapping[str, str] = os.environ
) -> Settings:
    _add_flags(parser)
    if argv and not argv[0].startswith("-"):
        argv = ["--model-path", *argv]
    parsed, engine_argv = parser.parse_known_args(argv)
    config = _read_config(parsed.config) if parsed.config else {}
    values: dict[str, Any] = {}
    for flag in _FLAGS:
        if given := _given(flag, parsed, config, environment):
            values[flag.name] = _convert(flag, *given)
    if "warmup_timeout" not in values and (seconds := _sglang_warmup_timeout(environment)) > 0:
        values["warmup_timeout"] = seconds
    if ignored := sorted(name for name in environment if name.startswith(_INCUMBENTS_PREFIX)):
        logger.warning(
            "ignoring %s: only the PyPI package reads such variables", ", ".join(ignored)
        )
    model = parsed.model_path or next(
        (config[key] for key in reversed(config) if f"--{key}" in _MODEL_FLAGS), None
    )
    if "engine_args_fd" not in values:
        _check_model(model)
    if parsed.model_path:
        engine_argv = ["--model-path", parsed.model_path, *engine_argv]
    port = values.get("port", Settings().port)
    settings = Settings(
        **{"metrics_port": port + 1, "health_port": port + 2, **values},
        engine_argv=[word for word in engine_argv if word not in _IMPLIED],
        engine_config={key: value for key, value in config.items() if f"--{key}" not in _IMPLIED},
    )
    _check_together(settings)
    return settings


def _given(
    flag: Flag, parsed: argparse.Namespace, config: dict[str, Any], environment: Mapping[str, str]
) -> tuple[str, object] | None:
    """Where the flag was given, and as what. Takes it out of `config`."""
    keys = [key for key in config if f"--{key}" in (flag.option, *flag.aliases)]
    in_file = [(f"{key} in {parsed.config}", config.pop(key)) for key in keys]
    if (value := getattr(parsed, flag.name)) is not None:
        return flag.option, value
    if in_file:
        return in_file[-1]
    variable = environment_variable(flag)
    if flag not in _FROM_ENVIRONMENT or variable not in environment:
        return None
    if flag.name.endswith("_port") and environment[variable].startswith(_SERVICE_LINKS):
        logger.warning("ignoring %s: Kubernetes has set it for a Service of that name", variable)
        return None
    return variable, environment[variable]


def _sglang_warmup_timeout(environment: Mapping[str, str]) -> float:
    text = environment.get("SGLANG_WARMUP_TIMEOUT", "0")
    try:
        return float(text)
    except ValueError:
        # As SGLang does.
        logger.warning("ignoring SGLANG_WARMUP_TIMEOUT: %r is not a number of seconds", text)
        return 0


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Every other flag goes to SGLang; `sglang serve --help` lists them. Our own flags and the "
        "secrets can also be set as variables, such as SMG_SERVICER_STALL_TIMEOUT."
    )
    parser.usage = "%(prog)s [--model-path] MODEL [FLAG ...]"
    parser.add_argument(*_MODEL_FLAGS, metavar="MODEL", help="a folder, or a name on the model hub")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags, ours and SGLang's")
    for flag in _FLAGS:
        default = getattr(Settings(), flag.name)
        shown = f" (default: {default})" if default and "default" not in flag.help else ""
        style: dict[str, Any] = {"metavar": "VALUE"} if flag.parse else {"action": "store_true"}
        summary = flag.help + shown if flag.help else argparse.SUPPRESS
        parser.add_argument(flag.option, *flag.aliases, default=None, help=summary, **style)


def _convert(flag: Flag, source: str, value: object) -> object:
    if flag.secret and isinstance(value, list):
        raise FatalError(f"{source} must be text: put it in quotes")
    text = ",".join(value) if isinstance(value, list) else str(value)
    try:
        return (flag.parse or parse_switch)(text)
    except ValueError as error:
        raise FatalError(f"{source} {error}") from None


def _read_config(path: str) -> dict[str, Any]:
    # Imported here, since YAML takes a moment that most starts need not spend.
    from smg_grpc_servicer.cli.config_file import read_config

    return read_config(path)


def _check_model(model: object) -> None:
    if not model:
        raise FatalError("--model-path is required")
    path = str(model)
    # A hub name has no such start. SGLang would take 20 s to find this out.
    if path.startswith(("/", ".", "~")) and not os.path.exists(path):
        raise FatalError(f"--model-path {path} does not exist")


def _check_together(settings: Settings) -> None:
    ports = (settings.port, settings.metrics_port, settings.health_port)
    fixed = [port for port in ports if port]
    if len(set(fixed)) < len(fixed) or max(fixed) > 65535:
        raise FatalError(
            f"--port, --metrics-port and --health-port must be three ports up to 65535, not {ports}"
        )
    if settings.hang_timeout <= settings.stall_timeout:
        raise FatalError(
            f"--hang-timeout ({settings.hang_timeout:g}) must be longer than "
            f"--stall-timeout ({settings.stall_timeout:g})"
        )
    if settings.engine_restarts and settings.is_follower:
        raise FatalError(f"--engine-restarts {NEEDS_ONE_NODE}")
    if settings.queues_while_recovering and not settings.restarts_allowed(nodes=1):
        raise FatalError("--queue-while-recovering on needs --engine-restarts above 0")
    wants_tls = settings.ssl_certfile or settings.ssl_keyfile or settings.ssl_ca_certs
    if (wants_tls or settings.enable_ssl_refresh) and not (
        settings.ssl_certfile and settings.ssl_keyfile
    ):
        raise FatalError("TLS needs both --ssl-certfile and --ssl-keyfile")
