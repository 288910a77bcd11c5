"""The flags of `serve` that we act on, and those of `relay`. Others of `serve` go to SGLang."""

import math
from collections.abc import Callable
from typing import NamedTuple

from smg_grpc_servicer.logs.lines import level_named
from smg_grpc_servicer.patch_table import parse_disabled

_MOST_BUCKETS = 100


class Flag(NamedTuple):
    name: str
    # None for a switch.
    parse: Callable[[str], object] | None
    help: str
    aliases: tuple[str, ...] = ()
    secret: bool = False

    @property
    def option(self) -> str:
        return "--" + self.name.replace("_", "-")


def environment_variable(flag: Flag) -> str:
    return f"SMG_SERVICER_{flag.name.upper()}"


def parse_switch(text: str) -> bool:
    """A switch has a value only in a --config file."""
    if text.lower() not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError(f"must be true or false, not {text!r}")
    return text.lower() in ("true", "yes", "on")


def _number(
    kind: Callable[[str], float], low: float, high: float, what: str
) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise ValueError(f"must be {what}, not {text!r}")
        return value

    return parse


def _choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}, not {text!r}")
        return text.lower()

    return parse


def _text(text: str) -> str:
    # An unset shell variable must not turn a key check off.
    if not text.strip():
        raise ValueError("must not be empty")
    return text


def _key(text: str) -> str:
    # Secrets often end in a newline, which no header can carry.
    return _text(text).strip()


def _counts(text: str) -> list[object]:
    return [_count(word) for word in text.replace(",", " ").split()]


def _bucket_edges(text: str) -> tuple[float, ...]:
    edge = _number(float, 1e-6, 1e9, "numbers of seconds above 0")
    edges = sorted(set(map(edge, text.replace(",", " ").split())))
    if not 1 <= len(edges) <= _MOST_BUCKETS:
        raise ValueError(f"must list 1 to {_MOST_BUCKETS} edges, not {len(edges)}")
    return tuple(edges)


def _side_port(text: str) -> float | None:
    if text.lower() == "off":
        return None
    return _number(int, 0, 65535, "a port up to 65535, 0 for any free one, or off")(text)


_port = _number(int, 1, 65535, "a port from 1 to 65535")
_count = _number(int, 1, 2**31 - 1, "a whole number of at least 1")
_mebibytes = _number(int, 1, 2047, "a whole number of MiB from 1 to 2047")
_timeout = _number(float, 0.1, 1e9, "a number of seconds of at least 0.1")
_delay = _number(float, 0, 1e9, "a number of seconds of at least 0")
_from_zero = _number(int, 0, 2**31 - 1, "0 or more")
_on_or_off = _choice("on", "off")

LOG_FORMAT_FLAG = Flag("log_format", _choice("text", "json"), "text, or json for one object a line")

OWN_FLAGS = (
    LOG_FORMAT_FLAG,
    Flag(
        "metrics_port",
        _side_port,
        "HTTP /metrics; 0 for any free port, or off (default: port + 1)",
        ("--smg-http-sidecar-port",),
    ),
    Flag("health_port", _side_port, "plaintext Health and Status; likewise (default: port + 2)"),
    Flag("workers", _count, "processes behind the serving port", ("--tokenizer-worker-num",)),
    Flag("stall_timeout", _timeout, "seconds without progress until readiness fails"),
    Flag("hang_timeout", _timeout, "seconds without progress until liveness fails"),
    Flag(
        "control_timeout",
        _timeout,
        "the most seconds for which a control call may block a rank "
        "(default: twice the load, and at least 600)",
    ),
    Flag("open_admin", _on_or_off, "on lets admin calls in without an --admin-api-key"),
    Flag("max_paused_requests", _from_zero, "new samples that may wait, as in a pause"),
    Flag("drain_delay", _delay, "seconds to go on accepting requests after SIGTERM or a cordon"),
    Flag("drain_timeout", _delay, "seconds that streams then get to finish"),
    Flag(
        "engine_restarts",
        _from_zero,
        "restarts in place allowed in an hour; 0 turns them off (default: 3 on one node)",
    ),
    Flag(
        "resume_timeout",
        _timeout,
        "seconds for which a request waits for a restart (default: twice the --restart-timeout)",
    ),
    Flag(
        "restart_timeout",
        _timeout,
        "seconds until a restart fails (default: twice the first start, and at least 120)",
    ),
    Flag(
        "queue_while_recovering", _on_or_off, "on stays ready in a restart, and lets requests wait"
    ),
    Flag("node_name", _text, "for the alert on bad hardware (default: the host's name)"),
    Flag("release_on_stall", _on_or_off, "on gives up, at a stall, requests that sent nothing"),
    Flag("standby", _on_or_off, "off saves the memory of the processes that wait for a restart"),
    Flag(
        "warmup_timeout",
        _timeout,
        "seconds until a worker's warm-up fails "
        "(default: twice the load, and at least 600, or 1800 in a pair)",
    ),
    Flag("warmup_budget", _delay, "seconds after which no further engine shape is warmed"),
    Flag("warmup_image", _on_or_off, "off leaves the image out of the warm-up"),
    Flag(
        "warmup_features",
        _choice("auto", "on", "off"),
        "warm sampling, penalties, logprobs and a grammar; auto does on an accelerator",
    ),
    Flag("warmup_prompt_lengths", _counts, "prompt lengths to warm, as in 128,2048"),
    Flag("warmup_batch_sizes", _counts, "batch sizes to warm, as in 4,64"),
    Flag("max_inflight_requests", _count, "samples that one worker serves at once"),
    Flag("max_message_mib", _mebibytes, "size of the largest request"),
    Flag("max_output_mib", _mebibytes, "logprobs and hidden states that one request may gather"),
    Flag("image_transport", _choice("auto", "inline"), "auto (/dev/shm where it can) or inline"),
    Flag(
        "latency_buckets",
        _bucket_edges,
        "edges of the latency histograms, as in 0.5,2,10 (default: 24 from 0.001 to 320)",
    ),
    Flag(
        "cache_dir",
        _text,
        "where models are downloaded: it must be writable, and is cleared of broken-off downloads",
    ),
    Flag("disable_patches", parse_disabled, "patches of SGLang to leave out, by name, or all"),
)

# SGLang's flags that concern the front end.
SHARED_FLAGS = (
    Flag("host", _text, "address of all three ports"),
    Flag("port", _port, "the serving port"),
    Flag("node_rank", _from_zero, "above 0, this node follows node 0"),
    Flag("log_level", level_named, "log level"),
    Flag("log_requests", None, "log one line for each request as it ends"),
    Flag(
        "log_requests_level",
        _number(int, 0, 3, "0, 1, 2 or 3"),
        "1 adds the sampling parameters, 2 some tokens, and 3 all (default: 0)",
    ),
    Flag("log_requests_format", _choice("text", "json"), "text or json"),
    Flag("enable_metrics", None, "add SGLang's own series to /metrics"),
    Flag("skip_server_warmup", None, "turn ready without a warm-up"),
    Flag(
        "weight_cache_mode",
        _choice("off", "daemon", "client"),
        "daemon keeps the weights on the GPUs through restarts; client uses a daemon of yours",
    ),
    Flag("api_key", _key, "bearer token for every RPC but health", secret=True),
    Flag("admin_api_key", _key, "bearer token for admin and control calls", secret=True),
    Flag("ssl_certfile", _text, "certificate chain of the serving port"),
    Flag("ssl_keyfile", _text, "its private key"),
    Flag("ssl_keyfile_password", _text, "the key's password", secret=True),
    Flag("ssl_ca_certs", _text, "require client certificates signed by these"),
    Flag("enable_ssl_refresh", None, "reload the TLS files when they change"),
)

RELAY_FLAGS = (
    Flag("port", _port, "the first of its gRPC ports, which are all on 127.0.0.1"),
    Flag("discovery_file", _text, "the file to keep for the router's flag of that name"),
    Flag("metrics_port", _side_port, "/metrics, /liveness and /readiness; 0 for any port, or off"),
    Flag("metrics_host", _text, "address of that port"),
    Flag("workers", _number(int, 1, 256, "1 to 256"), "processes that share the gRPC ports"),
    Flag("move_timeout", _delay, "seconds for which a stream waits for a replica that can take it"),
    Flag(
        "freeze_timeout",
        _number(float, 1, 1e9, "a number of seconds of at least 1"),
        "seconds of silence after which a replica's streams leave it",
    ),
    Flag("max_replica_losses", _from_zero, "replicas lost whole that one request may move off"),
    Flag("move_tokens", _count, "tokens of moved streams that a replica is to compute at once"),
    Flag("max_kept_mib", _count, "memory for the requests and responses that a move needs"),
    Flag("max_message_mib", _mebibytes, "size of the largest request"),
    Flag("drain_timeout", _delay, "seconds that streams get to finish after SIGTERM"),
    Flag("log_level", level_named, "log level"),
    LOG_FORMAT_FLAG,
)

# The whole command line of the self-test's server.
SETTINGS_ON_STDIN = "--settings-on-stdin"
PARSED_ARGS_FLAG = Flag("engine_args_fd", _count, "")
HIDDEN_FLAGS = (
    PARSED_ARGS_FLAG,
    Flag("engine", _text, ""),
    Flag("least_restart_timeout", _timeout, ""),
)
