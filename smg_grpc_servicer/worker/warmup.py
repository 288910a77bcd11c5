"""Runs a worker's warm-up, one worker at a time."""

import asyncio
import contextlib
import fcntl
import gc
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import FatalError, RequestError, one_line
from smg_grpc_servicer.ipc.reports import Warmup
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.shm.args_segment import try_lock
from smg_grpc_servicer.worker.requests.inference import Inference
from smg_grpc_servicer.worker.warmup_plan import Step, build_request

logger = logging.getLogger(__name__)

_LOCK_POLL = 0.05


class WarmupRunner:
    def __init__(self, settings: Settings, timeout: float, on_change: Callable[[], None]) -> None:
        self._timeout = timeout
        self._settings = settings
        self._on_change = on_change
        self._progress = Warmup()
        self._state_since = 0.0
        self._step: asyncio.Task[None] | None = None
        self._is_cut_short = False

    def cut_short(self) -> None:
        """The engine is warm and takes no requests. That must not keep us off the port."""
        if self._step is not None and not self._step.done():
            self._is_cut_short = True
            self._step.cancel()

    def progress(self) -> Warmup:
        elapsed = time.monotonic() - self._state_since
        if self._progress.state == "queued":
            self._progress.queue_wait_seconds = elapsed
        elif self._progress.state == "running":
            self._progress.duration_seconds = elapsed
        return self._progress

    async def run(
        self,
        inference: Inference,
        steps: list[Step],
        lock_path: str | None,
        after_warmup: Callable[[], Awaitable[None]],
    ) -> None:
        """Raises FatalError if a step fails or the time runs out."""
        skip = self._settings.skip_server_warmup
        for step in steps:
            if skip or step.is_turned_off:
                _note(self._progress.steps_skipped, step)
        if not skip:
            # The ladder last, since its budget would otherwise pay for the rest.
            steps = [step for step in steps if not step.is_turned_off]
            steps.sort(key=lambda step: step.is_optional)
            self._progress.steps_total = len(steps)
            try:
                async with self._alone(lock_path):
                    self._enter("running", start_time_seconds=time.time())
                    await self._run_steps(inference, steps)
                    self.progress()
            except (OSError, RequestError) as error:
                self._enter("failed", error=one_line(error))
                raise FatalError(f"warm-up failed: {one_line(error)}") from error
        duration = self._progress.duration_seconds
        await after_warmup()
        # What exists now lives as long as the process, so collections need not walk it again.
        gc.freeze()
        self._enter("skipped" if skip else "done", duration_seconds=duration)

    def _enter(self, state: str, **fields: object) -> None:
        self._progress = msgspec.structs.replace(self.progress(), state=state, **fields)
        self._state_since = time.monotonic()
        self._on_change()

    @contextlib.asynccontextmanager
    async def _alone(self, lock_path: str | None) -> AsyncIterator[None]:
        if lock_path is None:
            yield
            return
        self._enter("queued")
        with open(lock_path, "rb") as lock:  # noqa: ASYNC230 - an open file of the supervisor
            while not try_lock(lock, fcntl.LOCK_EX):  # noqa: ASYNC110 - flock has no event
                await asyncio.sleep(_LOCK_POLL)
            # If the last holder died, its requests are being aborted. Stay behind that.
            await asyncio.sleep(_LOCK_POLL)
            yield

    async def _run_steps(self, inference: Inference, steps: list[Step]) -> None:
        settings = self._settings
        ladder_ends = None
        try:
            async with asyncio.timeout(self._timeout):
                for position, step in enumerate(steps):
                    if step.is_optional:
                        ladder_ends = ladder_ends or time.monotonic() + settings.warmup_budget
                        if time.monotonic() >= ladder_ends:
                            logger.info("--warmup-budget is spent; larger shapes stay cold")
                            for cold in steps[position:]:
                                _note(self._progress.steps_skipped, cold)
                            break
                    if not await self._run_unless_cut_short(inference, step):
                        for cold in steps[position:]:
                            _note(self._progress.steps_skipped, cold)
                        break
        except TimeoutError:
            raise RequestError(
                "DEADLINE_EXCEEDED",
                f"step {self._progress.steps_done + 1} of {len(steps)} had not finished "
                f"at the --warmup-timeout of {round(self._timeout, 1):g} s",
            ) from None

    async def _run_unless_cut_short(self, inference: Inference, step: Step) -> bool:
        self._step = asyncio.create_task(self._run_step(inference, step))
        try:
            await self._step
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if not self._is_cut_short or (task is not None and task.cancelling()):
                raise
        return not self._is_cut_short

    async def _run_step(self, inference: Inference, step: Step) -> None:
        progress = self._progress
        try:
            await asyncio.gather(*(_send(inference, step) for _ in range(step.batch_size)))
        except RequestError as error:
            if not step.feature or error.code == "UNAVAILABLE":
                raise
            if step.name not in progress.steps_skipped:
                logger.info("%s stays cold: %s", step.name, error)
            _note(progress.steps_skipped, step)
        else:
            _note(progress.steps_run, step)
        progress.steps_done += 1
        self._on_change()


def _note(names: list[str], step: Step) -> None:
    if step.name not in names:
        names.append(step.name)


async def _send(inference: Inference, step: Step) -> None:
    async def check(encoded: bytes) -> None:
        if pb.GenerateResponse.FromString(encoded).complete.finish_reason == "abort":
            raise RequestError("INTERNAL", "the scheduler aborted the request")

    request = build_request(step, inference.facts)
    if isinstance(request, pb.EmbedRequest):
        await inference.embed(request, warmup_rank=step.dp_rank)
    else:
        await inference.generate(request, check, warmup_rank=step.dp_rank)
