"""A worker's part in a recovery: it holds its requests, tries the suspects, and sends all again."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.health.verdicts import restarting
from smg_grpc_servicer.ipc.reports import Blame, Bulletin, EngineLost, Release
from smg_grpc_servicer.ipc.work import Embed, Generate
from smg_grpc_servicer.recovery import policy
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.stats import Tally
from smg_grpc_servicer.tasks import Scope
from smg_grpc_servicer.worker.requests.inference import Inference, blamed
from smg_grpc_servicer.worker.requests.kept import (
    fingerprint,
    tokens_held_back,
    why_not_continuable,
)
from smg_grpc_servicer.worker.requests.streams import Stream, Streams

_LOOK_AT_A_TRIAL_EVERY = 0.005


@dataclass
class _Round:
    """What is to be sent to one run of the engine."""

    untried: list[Stream] = field(default_factory=list)
    on_trial: Stream | None = None
    sending: asyncio.Task[None] | None = None


class Holder:
    def __init__(
        self,
        settings: Settings,
        streams: Streams,
        inference: Inference,
        tally: Tally,
        on_blame: Callable[[Blame], None],
        on_change: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._streams = streams
        self._inference = inference
        self._tally = tally
        self._on_blame = on_blame
        self._on_change = on_change
        # In the order of their arrival. Those that have ended since are still in it.
        self._held: dict[Stream, None] = {}
        self._round = _Round()
        # Set while there is no warm engine. Waiting for trials does not count.
        self._waiting_since: float | None = None

    @property
    def held(self) -> int:
        return sum(stream.is_live for stream in self._held)

    @property
    def untried(self) -> int:
        return sum(stream.is_live for stream in self._round.untried)

    def on_engine_lost(self, loss: EngineLost) -> None:
        batch, on_trial = set(loss.batch), self._round.on_trial
        for stream in self._streams.live():
            if stream not in self._held:
                self._judge(stream, loss, self._is_among(stream, batch), stream is on_trial)
        self._held = dict.fromkeys(self._streams.live())
        suspects = [stream for stream in self._held if _calls_for_a_trial(stream)]
        self._round = _Round(sorted(suspects, key=_likeliest_first))
        self._waiting_since = self._waiting_since or time.monotonic()

    def on_bulletin(self, bulletin: Bulletin, run_scope: Scope | None, *, may_try: bool) -> None:
        if bulletin.release is not None:
            self._release(bulletin.release)
        if bulletin.trying is not None or bulletin.resumes:
            self._waiting_since = None
        self._end_overdue()
        sending = self._round.sending
        if not (run_scope and self._streams.manager.connected) or (sending and not sending.done()):
            return
        if may_try and self._round.untried:
            self._round.sending = run_scope.start(self._try_suspects())
        elif bulletin.resumes and self._held:
            self._round.sending = run_scope.start(self._resume_all())

    def _judge(self, stream: Stream, loss: EngineLost, in_batch: bool, on_trial: bool) -> None:
        kept, facts = stream.kept, self._inference.facts
        if kept is None:
            self._end(stream, restarting(loss.cause))
            return
        work, counts = kept.work(), stream.token_counts()
        if loss.how != "asked":
            furthest = max(counts) + tokens_held_back(work, facts)
            kept.suspicion = kept.suspicion.after_failure(
                min(counts), furthest, in_batch=in_batch, killed=loss.how == "killed"
            )
        fate = policy.fate(
            kept.suspicion,
            min(counts),
            on_trial=on_trial and loss.how != "asked",
            has_sent=stream.has_sent,
            releases_unsent=self._settings.release_on_stall == "on",
        )
        if fate == "blame":
            self._blame(stream, work)
        elif fate == "release":
            self._end(stream, restarting(loss.cause))
        elif obstacle := self._set_aside(stream, work):
            self._end(stream, f"{restarting(loss.cause)}; this request cannot go on: {obstacle}")

    def _set_aside(self, stream: Stream, work: Generate | Embed) -> str:
        """Leaves it running, and says why, if it could not be taken up again."""
        if obstacle := why_not_continuable(work, self._inference.facts):
            if stream.is_incremental and any(stream.token_counts()):
                return obstacle
            stream.start_over()
        self._streams.suspend(stream)
        return ""

    def _blame(self, stream: Stream, work: Generate | Embed) -> None:
        self._on_blame(Blame(work.caller_id, fingerprint(work)))
        self._streams.fail(stream, blamed())

    def _release(self, release: Release) -> None:
        spared = set(release.spared)
        for stream in self._streams.live():
            is_suspect = stream.kept and stream.kept.suspicion.stands(min(stream.token_counts()))
            stays = stream.has_sent or is_suspect or self._is_among(stream, spared)
            if stream.is_counted and not (release.only_unsent and stays):
                self._end(stream, release.reason)

    def _end_overdue(self) -> None:
        limit = self._settings.resume_timeout
        if self._waiting_since and time.monotonic() - self._waiting_since >= limit:
            for stream in self._held:
                self._end(
                    stream, f"the engine is not back after the --resume-timeout of {limit:g} s"
                )
            self._held, self._round = {}, _Round()

    async def _try_suspects(self) -> None:
        # A search without end would cost more than the next crash.
        deadline = time.monotonic() + self._settings.resume_timeout
        while self._round.untried and time.monotonic() < deadline:
            await self._try(self._round.untried[0])
            del self._round.untried[0]
        self._round.untried = []
        self._on_change()

    async def _try(self, stream: Stream) -> None:
        assert stream.kept is not None
        self._round.on_trial = stream
        await self._send_again(stream, on_trial=True)
        while stream.is_live and _calls_for_a_trial(stream):  # noqa: ASYNC110 - keeps rows cheap
            await asyncio.sleep(_LOOK_AT_A_TRIAL_EVERY)
        self._round.on_trial = None
        # One that cannot be broken off again runs on beside the next.
        if stream.is_live and not self._set_aside(stream, stream.kept.work()):
            self._held[stream] = None

    async def _resume_all(self) -> None:
        for stream in list(self._held):
            await self._send_again(stream, on_trial=False)
        self._on_change()

    async def _send_again(self, stream: Stream, *, on_trial: bool) -> None:
        if stream.is_live and stream.kept is not None:
            work = stream.kept.work()
            if on_trial and isinstance(work, Generate):
                # So that we see each token that it gets past.
                work.stream, work.sampling["stream_interval"] = True, 1
            try:
                await self._inference.send_again(stream, work)
            except RequestError as error:
                self._streams.fail(stream, error)
            self._tally.stats.resumed += stream.is_live and len(stream.attempts) == 2
        self._held.pop(stream, None)

    def _is_among(self, stream: Stream, ids: set[str]) -> bool:
        return bool(ids) and not ids.isdisjoint(self._streams.scheduler_ids(stream.attempts[-1]))

    def _end(self, stream: Stream, reason: str) -> None:
        if stream.is_live:
            self._streams.fail(stream, RequestError("UNAVAILABLE", reason))


def _calls_for_a_trial(stream: Stream) -> bool:
    return bool(stream.kept and stream.kept.suspicion.calls_for_a_trial(min(stream.token_counts())))


def _likeliest_first(stream: Stream) -> tuple[int, int]:
    """Most faults are in a prompt, and show at its first step."""
    assert stream.kept is not None
    return -stream.kept.suspicion.strikes, min(stream.token_counts())
