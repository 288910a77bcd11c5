"""Settings from the command line, then the --config file, then the environment."""

import argparse
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from smg_grpc_servicer.cli.serve_flags import (
    HIDDEN_FLAGS,
    OWN_FLAGS,
    SHARED_FLAGS,
    Flag,
    environment_variable,
)
from smg_grpc_servicer.errors import FatalError, one_line
from smg_grpc_servicer.settings import Settings

logger = logging.getLogger(__name__)

_INCUMBENTS_PREFIX = "SMG_SGLANG_SERVICER_"
_FLAGS = (*SHARED_FLAGS, *OWN_FLAGS, *HIDDEN_FLAGS)
# Not --port and --host: Kubernetes sets SMG_SERVICER_PORT beside a Service of that name.
_FROM_ENVIRONMENT = (*OWN_FLAGS, *(flag for flag in SHARED_FLAGS if flag.secret))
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
        options = (flag.option, *flag.aliases)
        variable = environment_variable(flag)
        sources = [
            (flag.option, getattr(parsed, flag.name)),
            *(
                (f"{option[2:]} in {parsed.config}", config.pop(option[2:], None))
                for option in options
            ),
            (variable, environment.get(variable) if flag in _FROM_ENVIRONMENT else None),
        ]
        if given := [(source, value) for source, value in sources if value is not None]:
            values[flag.name] = _convert(flag, *given[0])
    if "warmup_timeout" not in values and (seconds := _sglang_warmup_timeout(environment)) > 0:
        values["warmup_timeout"] = seconds
    if ignored := sorted(name for name in environment if name.startswith(_INCUMBENTS_PREFIX)):
        logger.warning(
            "ignoring %s: only the PyPI package reads such variables", ", ".join(ignored)
        )
    model = parsed.model_path or next(
        (config[k[2:]] for k in _MODEL_FLAGS if k[2:] in config), None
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
    if flag.parse is None:
        if not isinstance(value, bool):
            raise FatalError(f"{source} must be true or false, not {value!r}")
        return value
    if flag.secret and not isinstance(value, str):
        # YAML reads 0123 as 83, and yes as True.
        raise FatalError(f"{source} must be text: put it in quotes")
    try:
        return flag.parse(",".join(map(str, value)) if isinstance(value, list) else str(value))
    except ValueError as error:
        raise FatalError(f"{source} {error}") from None


def _read_config(path: str) -> dict[str, Any]:
    import yaml

    try:
        # As bytes, so that YAML finds the encoding from a byte-order mark.
        config = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise FatalError(f"cannot read --config {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise FatalError(f"--config {path} is not valid YAML: {one_line(error)}") from None
    if not isinstance(config, dict | None):
        raise FatalError(f"--config {path} must map flag names to values")
    for key, value in (config or {}).items():
        # A key that a template left blank must not turn a key check off.
        if value is None:
            raise FatalError(f"{key} in {path} has no value")
    return {str(key).lstrip("-").replace("_", "-"): value for key, value in (config or {}).items()}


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
    wants_tls = settings.ssl_certfile or settings.ssl_keyfile or settings.ssl_ca_certs
    if (wants_tls or settings.enable_ssl_refresh) and not (
        settings.ssl_certfile and settings.ssl_keyfile
    ):
        raise FatalError("TLS needs both --ssl-certfile and --ssl-keyfile")
