"""The two formats of our processes' lines, and their levels."""

import json
import logging
import sys
import time
from datetime import UTC, datetime
from typing import Any

TIME_FORMAT = "%Y-%m-%d %H:%M:%S"
_LEVELS = ("debug", "info", "warning", "error", "critical")
_OTHER_NAMES = {"warn": "warning", "fatal": "critical", "notset": "debug"}
_OURS = logging.getLogger("smg_grpc_servicer")

as_json = json.JSONEncoder(separators=(",", ":"), default=str).encode


def json_line(level: str, process: str, fields: dict[str, Any]) -> str:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    return as_json({"timestamp": now, "level": level, "process": process, **fields})


def text_line(level: str, process: str, message: str) -> str:
    return f"[{time.strftime(TIME_FORMAT)} {process}] {level} {message}"


class JsonFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self.process = process

    def format(self, record: logging.LogRecord) -> str:
        fields = {"message": record.getMessage()}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json_line(record.levelname, self.process, fields)


def level_named(text: str) -> str:
    level = _OTHER_NAMES.get(text.lower(), text.lower())
    if level not in _LEVELS:
        raise ValueError(f"must be one of {', '.join(_LEVELS)}, not {text[:100]!r}")
    return level


def set_level(level: str) -> None:
    _OURS.setLevel(level.upper())


def configure_logging(process: str, level: str, log_format: str) -> None:
    # Not only the root logger: in the request manager, SGLang takes that one over.
    handler = logging.StreamHandler()
    if log_format == "json":
        handler.setFormatter(JsonFormatter(process))
        logging.lastResort = logging.StreamHandler()
        logging.lastResort.setLevel(logging.WARNING)
        logging.lastResort.setFormatter(handler.formatter)
    else:
        text = f"[%(asctime)s {process}] %(levelname)s %(message)s"
        handler.setFormatter(logging.Formatter(text, TIME_FORMAT))
    _OURS.handlers = [handler]
    _OURS.propagate = False
    set_level(level)


def print_last_words(text: str) -> None:
    """Whatever the level. As text they stand alone, since a person at a terminal reads them."""
    for handler in _OURS.handlers:
        if isinstance(handler.formatter, JsonFormatter):
            text = json_line("ERROR", handler.formatter.process, {"message": text})
    sys.stderr.write(text + "\n")
