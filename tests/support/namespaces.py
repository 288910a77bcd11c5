"""Running a server as a container would."""

import subprocess

import pytest

AS_PID_1 = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")


def with_own_shm(size):
    """A command prefix. The process's /dev/shm is /proc/PID/root/dev/shm from outside."""
    return (
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o size={size} shm /dev/shm && exec "$@"',
        "sh",
    )


def _refusal():
    try:
        trial = subprocess.run([*AS_PID_1, "true"], capture_output=True, text=True)
    except FileNotFoundError as error:
        return str(error)
    return trial.stderr.strip() if trial.returncode else ""


_REFUSAL = _refusal()
needs_unshare = pytest.mark.skipif(bool(_REFUSAL), reason=f"may not unshare here: {_REFUSAL}")
