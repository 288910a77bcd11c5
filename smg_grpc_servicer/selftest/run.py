"""Runs the checks: first on the server, and then against the offline Engine.

The two never hold the devices at the same time, since either may need all their memory.
"""

import asyncio
import contextlib
import functools
import platform
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import grpc
import msgspec

from smg_grpc_servicer import __version__
from smg_grpc_servicer.errors import FatalError, one_line
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.selftest import answers, faults
from smg_grpc_servicer.selftest.findings import (
    CheckError,
    Comparison,
    DoesNotApplyError,
    Finding,
    passed,
)
from smg_grpc_servicer.selftest.memory import memory
from smg_grpc_servicer.selftest.offline import Offline
from smg_grpc_servicer.selftest.report import Report
from smg_grpc_servicer.selftest.server import Server, on_loopback
from smg_grpc_servicer.selftest.subject import TEXTS, Subject
from smg_grpc_servicer.selftest.throughput import throughput
from smg_grpc_servicer.selftest.timeouts import recommend
from smg_grpc_servicer.settings import Settings

T = TypeVar("T")
Check = Callable[[Subject], Awaitable[Finding | Comparison]]

# Those that disturb the server come last.
CHECKS: dict[str, Check] = {
    "tokens": answers.tokens,
    "grammar": answers.grammar,
    "logprobs": answers.logprobs,
    "prefill": faults.prefill,
    "throughput": throughput,
    "freeze": faults.freeze,
    "kill": faults.kill,
    "memory": memory,
}
# For one check. A slow load adds to it.
_LEAST_SECONDS = 1800
_LOADS_IN_A_CHECK = 4
_REMIND_EVERY = 30


class SelfTest:
    def __init__(
        self,
        settings: Settings,
        names: list[str],
        logs: tuple[Path, Path],
        say: Callable[[str], None],
    ) -> None:
        """`logs` are for the server and for the offline Engine."""
        self._settings = settings
        self._names = names
        self._logs = logs
        self._say = say
        self._seconds_for_a_check: float = _LEAST_SECONDS
        self._context_length = 0
        self._comparisons: dict[str, Comparison] = {}
        self._findings = {
            name: Finding("not run", "the self-test ended before it") for name in ("start", *names)
        }
        self._report = Report(disabled_patches=settings.disable_patches)
        self._report.versions = {
            "smg-grpc-servicer": __version__,
            "python": platform.python_version(),
        }

    def report(self) -> Report:
        """Also of a run that was cut short."""
        results = {finding.result for finding in self._findings.values()}
        return msgspec.structs.replace(
            self._report,
            passed=results <= {"passed", "does not apply"},
            checks=self._findings,
            timeouts=recommend(self._findings, self._context_length),
        )

    async def run(self) -> None:
        """Raises FatalError for flags that cannot be tested."""
        async with contextlib.AsyncExitStack() as stack:
            offline = await self._start_offline(stack)
            server = Server(on_loopback(self._settings), self._logs[0], self._say)
            stack.push_async_callback(server.close)
            subject = await self._start(server, offline)
            if subject is not None:
                await self._check_the_server(subject)
            await server.close()
            if subject is None:
                await self._explain_the_failed_start(offline)
            elif self._comparisons:
                await self._compare(offline)

    async def _start_offline(self, stack: contextlib.AsyncExitStack) -> Offline:
        settings = msgspec.structs.replace(
            on_loopback(self._settings), weight_cache_mode="off", enable_metrics=False
        )
        instance, offline = Instance.new(settings), Offline(self._logs[1])
        # Its process removes that too, since either of us may be killed.
        stack.callback(shutil.rmtree, instance.runtime_dir, ignore_errors=True)
        stack.push_async_callback(offline.close)
        try:
            async with self._progress("reading the flags"):
                setup = await offline.start(instance)
        except CheckError as error:
            raise FatalError(str(error)) from None
        if setup.nodes > 1 or settings.is_follower:
            raise FatalError("the self-test runs on one node: try a model that fits on one")
        if setup.disaggregation != "null":
            raise FatalError("the self-test has no peer: leave out --disaggregation-mode")
        self._report.versions |= setup.versions
        self._report.devices = setup.devices
        return offline

    async def _start(self, server: Server, offline: Offline) -> Subject | None:
        idle_gpu_mib: list[int] | str
        try:
            idle_gpu_mib = await offline.used_gpu_mib()
        except CheckError as error:
            idle_gpu_mib = str(error)

        async def start() -> Finding:
            began = time.monotonic()
            await server.start()
            seconds = time.monotonic() - began
            self._seconds_for_a_check += _LOADS_IN_A_CHECK * seconds + server.settings.hang_timeout
            return passed(f"ready after {seconds:.0f} s", seconds=seconds)

        async def describe() -> Subject:
            await _keep_serving(server)
            model, args = await server.client.model_info(), await server.client.server_args()
            self._report.server_args, self._context_length = args, model.max_context_length
            return Subject(server, offline, model, args, await offline.encode(TEXTS), idle_gpu_mib)

        self._note("start", await self._attempt("start", start, has_a_limit=False))
        if not server.is_running:
            if "warm-up" not in self._findings["start"].detail:
                return None
            self._say("starting again without the warm-up, for the other checks")
            server.settings = msgspec.structs.replace(server.settings, skip_server_warmup=True)
        subject = await self._attempt("asking for the model's limits", describe)
        if isinstance(subject, Finding):
            self._give_up(self._names, subject.detail)
            return None
        return subject

    async def _check_the_server(self, subject: Subject) -> None:
        for position, name in enumerate(self._names):
            serve = functools.partial(_keep_serving, subject.server)
            if failure := await self._attempt(name, serve):
                self._give_up(self._names[position:], failure.detail)
                return
            outcome = await self._attempt("", functools.partial(CHECKS[name], subject))
            if isinstance(outcome, Finding):
                self._note(name, outcome)
            else:
                self._comparisons[name] = outcome

    async def _compare(self, offline: Offline) -> None:
        if failure := await self._attempt("loading the offline Engine", offline.load):
            self._give_up(list(self._comparisons), failure.detail)
            return
        for name, compare in self._comparisons.items():
            self._note(name, await self._attempt(f"{name}, on the offline Engine", compare))

    async def _explain_the_failed_start(self, offline: Offline) -> None:
        if (start := self._findings["start"]).result != "failed":
            return
        self._give_up(self._names, "the server does not start")
        failure = await self._attempt("loading the offline Engine", offline.load)
        start.detail += (
            ". SGLang's offline Engine does not start with these flags either"
            if failure
            else ". SGLang's offline Engine does start with these flags"
        )

    async def _attempt(
        self, doing: str, step: Callable[[], Awaitable[T]], *, has_a_limit: bool = True
    ) -> T | Finding:
        """Whatever goes wrong is one check's failure."""
        limit = self._seconds_for_a_check if has_a_limit else None
        try:
            async with self._progress(doing), asyncio.timeout(limit):
                return await step()
        except TimeoutError:
            return Finding("failed", f"it was not over after {self._seconds_for_a_check:.0f} s")
        except Exception as error:  # noqa: BLE001
            return _finding_of(error)

    @contextlib.asynccontextmanager
    async def _progress(self, doing: str) -> AsyncIterator[None]:
        async def remind() -> None:
            began = time.monotonic()
            while True:
                await asyncio.sleep(_REMIND_EVERY)
                self._say(f"  {time.monotonic() - began:.0f} s so far")

        if doing:
            self._say(f"{doing} ...")
        reminder = asyncio.create_task(remind())
        try:
            yield
        finally:
            reminder.cancel()

    def _note(self, name: str, finding: Finding) -> None:
        self._findings[name] = finding
        self._say(f"{name}: {finding.result}")

    def _give_up(self, names: list[str], reason: str) -> None:
        self._findings |= {name: Finding("not run", reason) for name in names}


async def _keep_serving(server: Server) -> None:
    """After a check that has cost the server its engine, or its life."""
    with contextlib.suppress(CheckError):
        await server.wait_for(lambda status: status.phase == "serving")
        return
    await server.start()


def _finding_of(error: Exception) -> Finding:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, DoesNotApplyError):
        return Finding("does not apply", str(error))
    if isinstance(error, grpc.aio.AioRpcError):
        return Finding("failed", f"a request got {error.code().name}: {error.details()}")
    return Finding("failed", str(error) if isinstance(error, CheckError) else one_line(error))
