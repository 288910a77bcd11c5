"""Where a profile's traces go: below one folder, which the operator chooses and no caller."""

import os
import stat
import tempfile
from pathlib import Path

from smg_grpc_servicer.errors import cannot, invalid

_VARIABLE = "SGLANG_TORCH_PROFILER_DIR"


def make_trace_folder(output_dir: str | None) -> str:
    """Raises RequestError. A scheduler would find a bad folder out only as it writes."""
    try:
        root = _root()
        folder = Path(os.path.realpath(root / os.path.expanduser(output_dir or "")))
        if not folder.is_relative_to(root):
            raise invalid(f"output_dir must be below {root}, which {_VARIABLE} can change")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise invalid(f"output_dir is not a folder that the server can write to: {error}") from None
    return str(folder)


def _root() -> Path:
    if chosen := os.environ.get(_VARIABLE):
        return Path(os.path.realpath(os.path.expanduser(chosen)))
    own = Path(tempfile.gettempdir(), f"smg-servicer-traces-{os.geteuid()}")
    own.mkdir(0o700, exist_ok=True)
    # Anyone can take a name in the temporary folder first.
    found = own.lstat()
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
        raise cannot(f"{own} is not this user's own folder: remove it, or set {_VARIABLE}")
    return own.resolve()
