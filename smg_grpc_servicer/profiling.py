"""Checks a profile's options, for the RPC and the HTTP route alike."""

import os
import tempfile

from smg_grpc_servicer.errors import invalid
from smg_grpc_servicer.ipc.calls import StartProfile


def check_profile_options(options: StartProfile) -> None:
    """A scheduler meets these only when it writes its trace, and crashes."""
    for name, lowest in (("start_step", 0), ("num_steps", 1)):
        if (value := getattr(options, name)) is not None and not lowest <= value < 2**31:
            raise invalid(f"{name} must be from {lowest} to {2**31 - 1}, not {value}")
    if options.profile_by_stage and options.num_steps is None:
        raise invalid("profile_by_stage needs num_steps")
    prefix = options.profile_prefix or ""
    if "/" in prefix or "\0" in prefix or len(prefix.encode()) > 100:
        raise invalid("profile_prefix must be a file name of at most 100 bytes")
    directory = options.output_dir
    if directory is None:
        directory = os.environ.get("SGLANG_TORCH_PROFILER_DIR", "/tmp")
    try:
        directory = os.path.expanduser(directory)
        os.makedirs(directory, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except (OSError, ValueError) as error:
        raise invalid(
            f"output_dir is not a directory that the server can write to: {error}"
        ) from None
