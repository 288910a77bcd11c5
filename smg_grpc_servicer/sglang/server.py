"""The two doors through which SGLang's own command line starts us.

Both replace the calling process with the supervisor: it keeps the pid that receives signals,
and sheds the gigabyte of SGLang and torch that the caller has imported.
"""

import os
import pickle
import sys
import tempfile
from typing import Any, NoReturn

from smg_grpc_servicer.flags import PARSED_ARGS_FLAG, SHARED_FLAGS, environment_variable


async def serve_grpc(
    server_args: Any, model_info: Any = None, on_request_manager_ready: Any = None
) -> NoReturn:
    """What SGLang 0.5.x awaits under `--smg-grpc-mode`. It does not return.

    SGLang refuses `--enable-metrics` unless `on_request_manager_ready` is named here. That
    callback would start its HTTP routes; the supervisor serves them, so it is never called.
    """
    from sglang.srt.arg_groups.overrides import resolving_view

    args = resolving_view(server_args)
    argv = []
    for flag in SHARED_FLAGS:
        value = getattr(args, flag.name, None)
        if value and flag.secret:
            # A command line is readable by every user of the machine.
            os.environ[environment_variable(flag)] = value
        elif flag.name == "weight_cache_mode":
            continue
        elif value and (flag.name != "log_requests_level" or _was_typed(flag.option)):
            argv += [flag.option] if value is True else [f"{flag.option}={value}"]
    if args.tokenizer_worker_num > 1:
        argv.append(f"--workers={args.tokenizer_worker_num}")
    if getattr(args, "smg_http_sidecar_port", None) is not None:
        argv.append(f"--metrics-port={args.smg_http_sidecar_port}")
    with tempfile.TemporaryFile() as parsed:
        pickle.dump(server_args, parsed)
        parsed.flush()
        os.set_inheritable(parsed.fileno(), True)
        _become_supervisor([*argv, f"{PARSED_ARGS_FLAG.option}={parsed.fileno()}"])


def _was_typed(option: str) -> bool:
    """SGLang's default level would log prompts that nobody has asked for."""
    return any(word.partition("=")[0] == option for word in sys.argv)


def serve_backend() -> Any:
    """The entry point behind `sglang serve --model-type smg`."""
    from sglang.cli.serve_backends import ServeBackend

    return ServeBackend(api_version=1, run=lambda request: _become_supervisor(list(request.argv)))


def _become_supervisor(argv: list[str]) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(sys.executable, [sys.executable, "-P", "-m", "smg_grpc_servicer", "serve", *argv])
