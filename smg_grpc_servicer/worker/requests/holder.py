"""A worker's part in a recovery: it holds its requests, tries the suspects, and sends all again.

A crash parses no request, and the sending takes rests: there can be thousands of long ones.
"""

import asyncio
import time
from collections.abc import Callable

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.health.time_limits import TimeLimits
from smg_grpc_servicer.health.verdicts import restarting
from smg_grpc_servicer.ipc.batch_record import InHand
from smg_grpc_servicer.ipc.reports import (
    BlankFailed,
    Bulletin,
    Conviction,
    EngineLost,
    Finding,
    KilledOnTrial,
    Release,
)
from smg_grpc_servicer.recovery.moving import blameless
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.stats import Tally
from smg_grpc_servicer.tasks import Scope
from smg_grpc_servicer.worker.requests.inference import Inference, blamed
from smg_grpc_servicer.worker.requests.kept import fingerprint
from smg_grpc_servicer.worker.requests.stream import Stream
from smg_grpc_servicer.worker.requests.streams import Streams
from smg_grpc_servicer.worker.requests.trials import Sent, Trials

# A call takes many turns of the event loop, so one turn between two long requests is too little.
_BUSY_SECONDS = 0.02
_REST_SECONDS = 0.004


class Holder:
    def __init__(
        self,
        settings: Settings,
        streams: Streams,
        inference: Inference,
        tally: Tally,
        on_finding: Callable[[Finding], None],
        on_change: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._streams = streams
        self._inference = inference
        self._held = inference.held
        self._tally = tally
        self._on_finding = on_finding
        self._on_change = on_change
        # Of the current run, or of the next one.
        self.trials = Trials([], streams, inference)
        self._sending: asyncio.Task[None] | None = None
        # Waiting for trials does not count against the --resume-timeout.
        self._engine_was_warm_at = 0.0

    def on_engine_lost(self, loss: EngineLost) -> None:
        if loss.how != "explained":
            tried, was_alone = self.trials.in_batch(list(loss.batch))
            for sent in tried:
                self._judge_a_trial(sent, loss, is_proven=was_alone and sent.is_proof)
        for stream in self._streams.live():
            if stream not in self._held:
                self._hold_or_end(stream, loss)
        suspects = [stream for stream in self._held if stream.is_live and _is_untried(stream)]
        self.trials, self._sending = Trials(suspects, self._streams, self._inference), None

    def on_bulletin(self, bulletin: Bulletin, run_scope: Scope | None, number: int) -> None:
        """`number` is this worker's."""
        held, limits = self._held, bulletin.limits
        assert limits is not None
        held.may_resume = bulletin.resumes
        queued = bulletin.queued_samples
        held.queued_samples_of_others = sum(queued.values()) - queued.get(number, 0)
        if bulletin.release is not None:
            self._release(bulletin.release)
        if bulletin.trying is not None or bulletin.resumes:
            self._engine_was_warm_at = time.monotonic()
        else:
            self._end_overdue(limits.resume)
        is_sending = self._sending and not self._sending.done()
        if is_sending or not (run_scope and self._streams.manager.connected):
            return
        if bulletin.trying == number and self.trials.untried:
            self._sending = run_scope.start(self._try_suspects(limits))
        elif bulletin.resumes and held:
            self._sending = run_scope.start(self._resume_all())

    def _judge_a_trial(self, sent: Sent, loss: EngineLost, *, is_proven: bool) -> None:
        stream, killed = sent.suspect, loss.how == "killed"
        if stream is None or stream.kept is None:
            if is_proven and not killed:
                self._on_finding(BlankFailed(sent.size.samples, sent.size.tokens))
            return
        kept = stream.kept
        is_convicted = is_proven and kept.suspicion.is_convicted_by(killed=killed)
        kept.suspicion = kept.suspicion.after_failed_trial(loss.run, is_lone_kill=is_proven)
        if is_convicted:
            convicted = fingerprint(kept.work())
            self._on_finding(Conviction(stream.caller_id, convicted, list(kept.suspicion.runs)))
            self._streams.fail(stream, blamed(convicted))
        elif is_proven:
            self._on_finding(KilledOnTrial())

    def _hold_or_end(self, stream: Stream, loss: EngineLost) -> None:
        kept, reason = stream.kept, restarting(loss.cause)
        if kept is None:
            self._end(stream, reason)
            return
        tokens = max(stream.token_counts())
        if loss.how != "explained":
            in_hand = self._among(stream, loss.batch)
            kept.suspicion = kept.suspicion.after_failure(
                loss.run, tokens, in_hand, loss.explained_runs
            )
        # The router would carry a suspect to every other replica.
        is_free = not (stream.has_sent or stream.is_suspect)
        if is_free and self._settings.release_on_stall == "on":
            self._streams.fail(stream, blameless("stall", reason))
        elif kept.obstacle and stream.is_incremental and tokens:
            self._end(stream, f"{reason}; this request cannot go on: {kept.obstacle}")
        else:
            self._streams.suspend(stream)
            self._held.add(stream)

    def _release(self, release: Release) -> None:
        spared = set(release.spared)
        for stream in self._streams.live():
            is_spared = not spared.isdisjoint(self._streams.scheduler_ids(stream) if spared else ())
            stays = stream.has_sent or stream.is_suspect or is_spared
            if not stream.is_counted or (release.only_unsent and stays):
                continue
            # Without restarts, nobody notes which requests the engine has in hand.
            if release.only_unsent and stream.kept:
                self._streams.fail(stream, blameless("stall", release.reason))
            else:
                self._end(stream, release.reason)

    def _end_overdue(self, limit: float) -> None:
        if self._engine_was_warm_at <= (then := time.monotonic() - limit):
            reason = f"the engine is not back after the --resume-timeout of {round(limit, 1):g} s"
            for stream in self._held.since_before(then):
                self._end(stream, reason)
                self._held.remove(stream)

    async def _try_suspects(self, limits: TimeLimits) -> None:
        await self.trials.run(limits.restart + self._settings.hang_timeout)
        self._on_change()

    async def _resume_all(self) -> None:
        rested_at = time.monotonic()
        for stream in self._held:
            if stream.is_live and stream.kept is not None:
                if stream.kept.obstacle:
                    stream.start_over()
                try:
                    await self._inference.send_again(stream, stream.kept.work())
                except RequestError as error:
                    self._streams.fail(stream, error)
                if stream.on_event is not None and stream.is_live:
                    stream.on_event("continue")
                self._tally.stats.resumed += stream.is_live and len(stream.attempts) == 2
            self._held.remove(stream)
            if time.monotonic() - rested_at > _BUSY_SECONDS:
                await asyncio.sleep(_REST_SECONDS)
                rested_at = time.monotonic()
        self._on_change()

    def _among(self, stream: Stream, batch: dict[str, InHand]) -> dict[int, InHand]:
        """By sample."""
        ids = self._streams.scheduler_ids(stream) if batch else ()
        return {sample: batch[rid] for sample, rid in enumerate(ids) if rid in batch}

    def _end(self, stream: Stream, reason: str) -> None:
        if stream.is_live:
            self._streams.fail(stream, RequestError("UNAVAILABLE", reason))


def _is_untried(stream: Stream) -> bool:
    return stream.kept is not None and stream.is_suspect and not stream.kept.suspicion.is_tried
