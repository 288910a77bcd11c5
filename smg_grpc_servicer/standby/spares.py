"""Processes that are started ahead of need, and import while nobody waits for them.

None is forked, since an import may already have touched CUDA. A spare stands in for a process
only if it was started as that one would have been: variables and NUMA binding take effect during
the imports. Otherwise the process starts the ordinary way, which is only slower.
"""

import contextlib
import importlib
import logging
import multiprocessing
import os
import pickle
import resource
import sys
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from multiprocessing import context, reduction, resource_tracker, spawn
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import msgspec

from smg_grpc_servicer.signals import leave_ending_to_the_supervisor
from smg_grpc_servicer.standby.variables import with_variables

logger = logging.getLogger(__name__)

Role = Literal["scheduler", "controller"]
# Variables that are read only after the imports, so that a spare can take them with its job.
_READ_LATE = (
    *("NCCL_", "MC_FORCE_TCP", "CUDA_MODULE_LOADING"),
    *("SGLANG_RUN_ID", "TMPDIR", "PROMETHEUS_MULTIPROC_DIR"),
)
_INHERITED_LIMITS = (resource.RLIMIT_NOFILE, resource.RLIMIT_STACK)


class Recipe(msgspec.Struct):
    """How a process is started."""

    role: Role
    # Those that differ from what its parent was started with.
    variables: dict[str, str | None]
    # A script that runs in place of the interpreter, as one that calls numactl.
    wrapper: str = ""
    # Of the processes that it starts in turn.
    children: list["Recipe"] = []


class Spares:
    """The spares of one process, which has to be their parent."""

    def __init__(
        self, recipes: list[Recipe], preload: Callable[[Role], None], directory: str
    ) -> None:
        # The default would be to fork, and the children inherit the choice.
        multiprocessing.set_start_method("spawn", force=True)
        # It starts with the first process otherwise, and its start unblocks the signals.
        resource_tracker.ensure_running()
        leave_ending_to_the_supervisor()
        self._base = dict(os.environ)
        self._by_imports: dict[str, str | None] = {}
        self._idle = [_Spare(recipe, preload, directory) for recipe in recipes]
        # Kept, so that their pipes stay open until they have read their jobs.
        self._used: list[_Spare] = []
        # Of each process that has been asked for.
        self.recipes: list[Recipe] = []

    def note_imports(self, but: Collection[str] = ()) -> None:
        """What our imports have set until now, a spare's imports set too."""
        changes = _changes(self._base, os.environ)
        self._by_imports = {name: value for name, value in changes.items() if name not in but}

    def wait_for_answers(self) -> None:
        """A spare answers once it has imported everything, and its own spares have answered."""
        for spare in self._idle:
            spare.wait_for_answer()

    def in_place_of_multiprocessing(self, role_of: Callable[[Any], Role]) -> Any:
        """A module whose `Process` takes a spare where one fits."""

        def process(target: Any, args: Any = (), kwargs: Any = None) -> _Deferred:
            return _Deferred(lambda: self._start(role_of(target), target, args, kwargs or {}))

        return SimpleNamespace(**vars(multiprocessing) | {"Process": process})

    def dismiss(self) -> None:
        while self._idle:
            self._idle.pop().dismiss()

    def _start(self, role: Role, target: Any, args: Any, kwargs: Any) -> Any:
        executable = os.fsdecode(spawn.get_executable())
        wrapper = "" if executable == sys.executable else Path(executable).read_text()
        wanted = Recipe(role, _changes(self._base, os.environ), wrapper)
        self.recipes.append(wanted)
        for spare in list(self._idle):
            if self._fits(spare.recipe, wanted):
                self._idle.remove(spare)
                self._used.append(spare)
                with contextlib.suppress(OSError):
                    return spare.hand_over(target, args, kwargs)
        if self._idle:
            # Without the values, which can be secrets.
            differing = dict(
                self._with_imports(self._idle[0].recipe).items()
                ^ self._with_imports(wanted).items()
            )
            cause = ", ".join(sorted(differing)) or "how it is started"
            logger.info("the %s starts anew: its spare differs in %s", role, cause)
        process = multiprocessing.Process(target=target, args=args, kwargs=kwargs)
        process.start()
        return process

    def _fits(self, had: Recipe, wanted: Recipe) -> bool:
        same_variables = self._with_imports(had) == self._with_imports(wanted)
        return same_variables and (had.role, had.wrapper) == (wanted.role, wanted.wrapper)

    def _with_imports(self, recipe: Recipe) -> dict[str, str]:
        variables = self._base | self._by_imports | recipe.variables
        return {name: value for name, value in variables.items() if value is not None}


class _Deferred:
    """Stands for a process, which is chosen when it is started."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self._start = start
        self._process: Any = None

    def start(self) -> None:
        self._process = self._start()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)


class _Spare:
    def __init__(self, recipe: Recipe, preload: Callable[[Role], None], directory: str) -> None:
        self.recipe = recipe
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.Process(
            target=_stand_by, args=(theirs, recipe, preload, directory)
        )
        with theirs, _started_as(recipe, directory):
            self._process.start()

    def wait_for_answer(self) -> None:
        # One that has died is only a slower start.
        with contextlib.suppress(EOFError, OSError):
            self._pipe.send(None)
            self._pipe.recv()

    def hand_over(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Raises OSError if the spare has died."""
        pid, descriptors = self._process.pid, _Descriptors()
        assert pid is not None
        context.set_spawning_popen(descriptors)  # type: ignore[arg-type]
        try:
            job = reduction.ForkingPickler.dumps((target, args, kwargs))
        finally:
            context.set_spawning_popen(None)
        for limit in _INHERITED_LIMITS:
            resource.prlimit(pid, limit, resource.getrlimit(limit))
        self._pipe.send((dict(os.environ), len(descriptors), bytes(job)))
        for descriptor in descriptors:
            reduction.send_handle(self._pipe, descriptor, pid)
        return self._process

    def dismiss(self) -> None:
        # Its own spares, if it has any, see their pipes close.
        self._process.kill()
        self._process.join()


class _Descriptors(list[int]):
    """What multiprocessing asks of a starting process when it pickles a pipe."""

    def duplicate_for_child(self, descriptor: int) -> int:
        self.append(descriptor)
        return len(self) - 1

    class DupFd(int):
        def detach(self) -> int:
            return _received[self]


# In a spare: the descriptors that came with its job, and its own spares.
_received: list[int] = []
_own: list[Spares] = []


def own_spares() -> Spares | None:
    return _own[0] if _own else None


def _stand_by(
    pipe: "Connection[Any, Any]", recipe: Recipe, preload: Callable[[Role], None], directory: str
) -> None:
    # The job will name this process. That library finds the name only before the environment moves.
    with contextlib.suppress(ImportError):
        importlib.import_module("setproctitle").getproctitle()
    spares = Spares(recipe.children, preload, directory)
    _own.append(spares)
    # The job meets the same error, and knows how to report it.
    with contextlib.suppress(Exception):
        preload(recipe.role)
    spares.note_imports()
    try:
        while (order := pipe.recv()) is None:
            spares.wait_for_answers()
            pipe.send(None)
        variables, count, job = order
        _received.extend(reduction.recv_handle(pipe) for _ in range(count))
    except (EOFError, OSError):
        spares.dismiss()
        return
    os.environ.update(variables)
    tempfile.tempdir = None
    target, args, kwargs = pickle.loads(job)
    target(*args, **kwargs)


def _changes(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    return {
        name: after.get(name)
        for name in before.keys() | after.keys()
        if before.get(name) != after.get(name) and not name.startswith(_READ_LATE)
    }


@contextlib.contextmanager
def _started_as(recipe: Recipe, directory: str) -> Iterator[None]:
    if recipe.wrapper:
        # Named by its text, so that standbys share one.
        script = Path(directory, f"wrapper-{zlib.crc32(recipe.wrapper.encode()):x}")
        if not script.exists():
            script.write_text(recipe.wrapper)
            script.chmod(0o700)
        spawn.set_executable(str(script))
    try:
        with with_variables(recipe.variables):
            yield
    finally:
        spawn.set_executable(sys.executable)
