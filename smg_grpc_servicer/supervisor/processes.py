"""Starts, watches and ends processes."""

import asyncio
import contextlib
import ctypes
import fcntl
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


@dataclass(eq=False)
class Process:
    role: str
    name: str
    pid: int
    dp_rank: int | None = None
    # As `os.waitstatus_to_exitcode` gives it; None while it runs, or if another parent took it.
    exit_code: int | None = None

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})"

    def describe_end(self) -> str:
        if self.exit_code is None:
            return f"{self} has ended"
        if self.exit_code >= 0:
            return f"{self} exited with code {self.exit_code}"
        try:
            return f"{self} was killed by {signal.Signals(-self.exit_code).name}"
        except ValueError:
            return f"{self} was killed by signal {-self.exit_code}"


class Processes:
    def __init__(self, on_end: Callable[[Process], None]) -> None:
        self._on_end = on_end
        self.watched: dict[int, Process] = {}
        self._pidfds: dict[int, int] = {}
        # The write end of each group's lifeline, by the group's leader.
        self._lifelines: dict[int, int] = {}
        # Orphaned schedulers become ours to reap, whether or not we are pid 1.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def spawn(self, role: str, name: str, environment: dict[str, str], *arguments: str) -> Process:
        """Start a role in a process group of its own, which cannot outlive us.

        The child holds the read end of a pipe that is set to send SIGKILL to its group when
        the write end closes. That reaches stopped processes, and grandchildren that are still
        importing, which a parent-death signal does not.
        """
        held, lifeline = os.pipe()
        os.set_inheritable(held, True)
        # -P, or a folder in the working directory could stand in for a package.
        argv = [sys.executable, "-P", "-m", f"smg_grpc_servicer.{role}", str(os.getpid())]
        argv += arguments
        try:
            pid = os.posix_spawn(sys.executable, argv, environment, setsid=True, setsigmask=())
        except OSError:
            os.close(held)
            os.close(lifeline)
            raise
        fcntl.fcntl(held, fcntl.F_SETOWN, -pid)
        fcntl.fcntl(held, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(held, fcntl.F_SETFL, os.O_ASYNC)
        # This also frees the descriptor that watching the process takes.
        os.close(held)
        self._lifelines[pid] = lifeline
        return self.watch(Process(role, name, pid))

    def watch(self, process: Process) -> Process:
        loop = asyncio.get_running_loop()
        self.watched[process.pid] = process
        try:
            pidfd = self._pidfds[process.pid] = os.pidfd_open(process.pid)
        except ProcessLookupError:
            loop.call_soon(self._ended, process)
        else:
            loop.add_reader(pidfd, self._ended, process)
        return process

    def kill(self, process: Process) -> None:
        if (pidfd := self._pidfds.get(process.pid)) is not None:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)

    def kill_with_descendants(self, leader: Process) -> None:
        if leader.pid in self._lifelines:
            self._kill_group(leader.pid)

    def reap(self) -> bool:
        """Collect the children that have ended, and say whether any are left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if process := self.watched.get(pid):
                process.exit_code = os.waitstatus_to_exitcode(status)

    def first_cause(self, ended: Process) -> Process:
        """Schedulers die with their parent, and can be seen to do so before it."""
        for role in ("manager", "controller"):
            if ended.role == role:
                break
            for process in self.watched.values():
                if process.role == role and (code := _exit_code_of_zombie(process.pid)) is not None:
                    process.exit_code = code
                    return process
        return ended

    async def kill_all(self, patience: float) -> None:
        """Return when our descendants are gone, or after `patience` seconds."""
        for leader in list(self._lifelines):
            self._kill_group(leader)
        deadline = time.monotonic() + patience
        while self.reap() and time.monotonic() < deadline:  # noqa: ASYNC110 - no SIGCHLD in uvloop
            await asyncio.sleep(0.01)

    def _kill_group(self, leader: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader, signal.SIGKILL)
        os.close(self._lifelines.pop(leader))

    def _ended(self, process: Process) -> None:
        if (pidfd := self._pidfds.pop(process.pid, None)) is not None:
            asyncio.get_running_loop().remove_reader(pidfd)
            os.close(pidfd)
        if process.exit_code is None:
            process.exit_code = _exit_code_of_zombie(process.pid)
        if process.pid in self._lifelines:
            self._kill_group(process.pid)
        self.reap()
        del self.watched[process.pid]
        self._on_end(process)


def is_stopped(process: Process) -> bool:
    """By a signal or a debugger."""
    return _state_and_status(process.pid)[0] in ("T", "t")


def _exit_code_of_zombie(pid: int) -> int | None:
    """The only way to learn how a grandchild ended."""
    state, status = _state_and_status(pid)
    return os.waitstatus_to_exitcode(status) if state == "Z" else None


def _state_and_status(pid: int) -> tuple[str, int]:
    try:
        state, *_, status = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (OSError, ValueError):
        return "", 0
    return state, int(status)
