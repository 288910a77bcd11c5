"""One Generate call through the relay: an attempt at its own replica, and one at each new one."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from smg_grpc_servicer.errors import quoted
from smg_grpc_servicer.logs.requests import LONGEST_TEXT, RequestLines, ids_of
from smg_grpc_servicer.outcomes import Patience
from smg_grpc_servicer.recovery.moving import BLAMELESS, CONVICTED, TICKET
from smg_grpc_servicer.relay.fleet import Fleet, Need
from smg_grpc_servicer.relay.messages import Counts, LossCause, MoveCause, RelaySettings
from smg_grpc_servicer.relay.mover import Mover, Place
from smg_grpc_servicer.relay.passing import OK, Status, headers_of, is_down, status_of, unavailable
from smg_grpc_servicer.relay.replica import Replica
from smg_grpc_servicer.relay.transcript import Budget, Transcript
from smg_grpc_servicer.rpc.health_service import Context
from smg_grpc_servicer.rpc.server import CLIENT_HAS_GONE

logger = logging.getLogger(__name__)

GENERATE = "/sglang.grpc.scheduler.SglangScheduler/Generate"
_RESUME = "/smg.servicer.v1.Streams/Resume"
# What gRPC makes of a connection that breaks.
_BROKEN = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNKNOWN, grpc.StatusCode.CANCELLED)
# gRPC has no other sign of it. If these words change, a move counts as one off a lost replica.
_NEVER_SENT = "failed to connect"
_NO_ROOM = (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNIMPLEMENTED)
# After these, nobody can say that the request was not the cause.
_LOSSES = ("lost", "frozen")
_EXCUSES: dict[object, MoveCause] = {"refused": "refused", "drain": "drain", "stall": "stall"}
_HAS_LEFT = "the stream has left the frozen or restarting replica at"
_SHUNS_FOR = 2.0
_LOOKS_EVERY = 1.0


@dataclass
class Carriage:
    """What the streams of one carrier share."""

    settings: RelaySettings
    fleet: Fleet
    mover: Mover
    budget: Budget
    counts: Counts
    lines: RequestLines
    patience: Patience


class _EndedError(Exception):
    def __init__(self, status: Status) -> None:
        self.status = status


class RelayedStream:
    def __init__(
        self, request: bytes, request_id: str, home: Replica, context: Context, shared: Carriage
    ) -> None:
        self.request_id = request_id
        self._context = context
        self._shared = shared
        self._transcript = Transcript(request, shared.budget)
        self._first_request = [request]
        self.home = home
        self.ticket = secrets.token_hex(8)
        self.headers = [each for each in headers_of(context) if each[0] not in (TICKET, CONVICTED)]
        # Where it runs. None while it waits.
        self.replica: Replica | None = home
        self._call: Any = None
        self._has_responses = False
        self._heard_at, self._long_gap_ended_at = time.monotonic(), -math.inf
        self._has_left = False
        self._place: Place | None = None
        self._is_woken = asyncio.Event()
        self._lora_id: str | None = None
        self._need: Need | None = None
        self._shunned_until: dict[Replica, float] = {}
        self._losses = 0
        # Why it is on its way, from the moment that it wants to leave until its next response.
        self._cause: MoveCause | None = None
        self._leaves_for: MoveCause = "restart"
        self.is_aborted = False
        # Set to end it from outside.
        self._ending: Status | None = None

    async def run(self) -> Status:
        try:
            return await self._follow()
        except _EndedError as ended:
            return ended.status
        except CLIENT_HAS_GONE:
            self.note_its_caller_left()
            raise
        finally:
            self._shared.mover.remove(self)
            self._release_place()
            self._transcript.close()

    def note_its_caller_left(self) -> None:
        """A replica cannot count this: to it, a move looks the same."""
        had_left, self._has_left, now = self._has_left, True, time.monotonic()
        if had_left or self._ending is not None:
            return
        replica = self.replica
        is_on_its_way = self._cause is not None or (replica is not None and replica.is_down)
        if self._shared.patience.was_owed(
            now - self._heard_at,
            now - self._long_gap_ended_at,
            is_stuck=is_on_its_way or (replica is not None and replica.state.is_stuck),
            hears_each_step=self._streams(),
        ):
            self._shared.counts.abandoned += 1
            self._tell_of_harm({"outcome": "abandoned"})

    def look_at_its_replica(self, free_tickets: frozenset[str]) -> None:
        """It stays where it is until another replica has a place for it."""
        assert self.replica is not None
        mover, is_frozen = self._shared.mover, self.replica.condition == "frozen"
        if not (is_frozen or self.ticket in free_tickets):
            mover.remove(self)
        elif self not in mover and self._call is not None and not self.is_aborted:
            may_leave = not is_frozen or self._losses < self._shared.settings.max_replica_losses
            if may_leave and (need := self._find_need()):
                self._leaves_for = "frozen" if is_frozen else "restart"
                mover.add(self, need, self._tokens())

    def shuns(self, replica: Replica) -> bool:
        return replica is self.replica or self._shunned_until.get(replica, 0) > time.monotonic()

    def take(self, place: Place) -> None:
        self._release_place()
        self._place = place
        self.interrupt()

    def end(self, status: Status) -> None:
        self._ending = status
        self.interrupt()

    def interrupt(self) -> None:
        """A replica that is frozen sees the cancellation when it comes back, and aborts."""
        call, self._call = self._call, None
        if call is not None:
            call.cancel()
        self._is_woken.set()

    async def _follow(self) -> Status:
        status, cause = await self._attempt(self.home, GENERATE, self._first_request)
        first_status, left_at = status, 0.0
        while cause is not None:
            if cause != "refused" or self._cause is None:
                first_status, left_at, self._cause = status, time.monotonic(), cause
            self._losses += cause in _LOSSES
            logger.debug("stream %s must move (%s): %s", self.ticket, cause, quoted(status.details))
            replica = await self._find_a_replica(first_status, left_at)
            assert self._need is not None
            request = [self._transcript.resume_request(self._need.weights_id)]
            status, cause = await self._attempt(replica, _RESUME, request)
        return status

    async def _attempt(
        self, replica: Replica, method: str, request: list[bytes]
    ) -> tuple[Status, MoveCause | None]:
        """Returns how it ended, and why the stream should go elsewhere, if it should."""
        fleet = self._shared.fleet
        if replica.is_down:
            request.clear()
            return self._after(replica, is_down(replica), "refused")
        headers = [*self.headers, (TICKET, self.ticket), *fleet.convictions_header()]
        call = replica.call(method, request.pop(), headers, self._context.time_remaining())
        self.replica, self._call = replica, call
        has_answered = await self._pass_on(call)
        was_interrupted, self.replica, self._call = self._call is None, None, None
        if was_interrupted:
            return unavailable(f"{_HAS_LEFT} {replica.address}"), self._leaves_for
        self._shared.mover.remove(self)
        status = await status_of(call)
        fleet.note_convictions(filter(None, [status.trailer(CONVICTED)]))
        is_unanswered_move = method == _RESUME and not has_answered
        return self._after(replica, status, _cause_of(status, is_unanswered_move))

    def _after(
        self, replica: Replica, status: Status, cause: MoveCause | None
    ) -> tuple[Status, MoveCause | None]:
        self._release_place()
        if cause == "refused":
            self._shunned_until[replica] = time.monotonic() + _SHUNS_FOR
        elif cause is not None:
            replica.doubt()
        return status, cause

    async def _pass_on(self, call: Any) -> bool:
        """Until the call ends or is interrupted. Returns whether it had a response."""
        keep, write, has_answered = self._transcript.add, self._context.write, False
        long_gap = self._shared.patience.long_gap
        try:
            async for response in call:
                now = time.monotonic()
                if now - self._heard_at >= long_gap and self._has_responses:
                    self._long_gap_ended_at = now
                if not has_answered:
                    has_answered = True
                    self._on_first_response()
                keep(response)
                await write(response)
                # After the write, since a slow reader's wait is not ours.
                self._heard_at = time.monotonic()
        except grpc.aio.AioRpcError:
            pass
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if self._call is call or (task and task.cancelling()):
                raise
        finally:
            call.cancel()
        return has_answered

    def _on_first_response(self) -> None:
        self._has_responses = True
        if self._cause is not None and self._call is not None:
            self._shared.counts.count_move(self._cause)
            self._cause = None
            self._shunned_until.clear()
            self._release_place()

    async def _find_a_replica(self, status: Status, left_at: float) -> Replica:
        """Raises _EndedError. `status` is what its client gets if no replica can take it."""
        need = self._find_need()
        await self._end_if_over()
        if self._cause == "refused" and not self._has_responses:
            return self._stand_in(need, status)
        if need is None:
            raise _EndedError(self._lose(self._why_it_stays(), status))
        if self._losses > self._shared.settings.max_replica_losses:
            raise _EndedError(self._lose("too_many_losses", self._after_too_many_losses(status)))
        if self._place is None:
            self._shared.mover.add(self, need, self._tokens())
        while self._place is None:
            self._give_up_if_due(need, status, left_at)
            self._is_woken.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOKS_EVERY):
                    await self._is_woken.wait()
            await self._end_if_over()
        return self._place.replica

    def _stand_in(self, need: Need | None, refusal: Status) -> Replica:
        """For a new request that its replica has turned away. It neither waits nor is paced."""
        fit = self._shared.fleet.fit_for(need) if need else []
        if not (untried := [each for each in fit if each not in self._shunned_until]):
            raise _EndedError(refusal)
        replica = min(untried, key=lambda each: each.load)
        replica.arrivals += 1
        return replica

    async def _end_if_over(self) -> None:
        transcript = self._transcript
        if self._ending is not None:
            raise _EndedError(self._lose("shutdown", self._ending))
        if self.is_aborted:
            if not transcript.is_whole:
                raise _EndedError(Status(grpc.StatusCode.CANCELLED, "the request was aborted"))
            for complete in transcript.aborted_completes():
                await self._context.write(complete)
            raise _EndedError(OK)
        # Where `n` is unset, only a replica knows how many samples there are.
        completed = len(transcript.completed) if transcript.is_whole else 0
        if completed and completed == transcript.request().sampling_params.n:
            raise _EndedError(OK)

    def _give_up_if_due(self, need: Need, status: Status, left_at: float) -> None:
        fleet, limit = self._shared.fleet, self._shared.settings.move_timeout
        if not self._has_responses and fleet.has_a_ready_replica and not fleet.fit_for(need):
            raise _EndedError(self._lose("handed_back", status))
        if time.monotonic() - left_at >= limit:
            reason = f"no replica with its weights took it within the --move-timeout of {limit:g} s"
            raise _EndedError(self._lose("no_sibling", unavailable(f"{status.details}; {reason}")))

    def _find_need(self) -> Need | None:
        transcript = self._transcript
        transcript.fold()
        if not transcript.is_whole:
            return None
        try:
            lora_id = transcript.request().lora_id if self._lora_id is None else self._lora_id
        except DecodeError:
            return None
        self._lora_id, weights_id = lora_id, transcript.weights_id
        if weights_id is None:
            weights_id = self._need.weights_id if self._need else self.home.weights_ids.get(lora_id)
        self._need = Need(lora_id, weights_id) if weights_id else None
        return self._need

    def _tokens(self) -> int:
        made = (each.chunk.completion_tokens for each in self._transcript.unfinished().values())
        return int(len(self._transcript.request().tokenized.input_ids) + sum(made))

    def _why_it_stays(self) -> LossCause:
        if not self._has_responses:
            return "handed_back"
        return "not_resumable" if self._transcript.is_whole else "unprotected"

    def _after_too_many_losses(self, status: Status) -> Status:
        details = f"{status.details}; replicas lost while they had this request: {self._losses}"
        # The router would take an UNAVAILABLE one to further replicas, unless it has streamed.
        has_streamed = self._has_responses and self._transcript.request().stream
        return unavailable(details) if has_streamed else Status(grpc.StatusCode.ABORTED, details)

    def _lose(self, cause: LossCause, status: Status) -> Status:
        self._shared.counts.count_loss(cause)
        fields = {"status": status.code.name, "outcome": "failed", "cause": cause}
        self._tell_of_harm(fields | {"error": status.details[:LONGEST_TEXT]})
        return status

    def _tell_of_harm(self, fields: dict[str, str]) -> None:
        traceparent = str(dict(self.headers).get("traceparent", ""))
        self._shared.lines.tell_of_harm(ids_of(self.request_id, traceparent) | fields)

    def _streams(self) -> bool:
        with contextlib.suppress(DecodeError):
            return self._has_responses or (
                self._transcript.is_whole and self._transcript.request().stream
            )
        return False

    def _release_place(self) -> None:
        place, self._place = self._place, None
        if place is not None:
            place.release()


def _cause_of(status: Status, is_unanswered_move: bool) -> MoveCause | None:
    if excuse := _EXCUSES.get(status.trailer(BLAMELESS)):
        return excuse
    if status.code in _BROKEN:
        return "refused" if status.details.startswith(_NEVER_SENT) else "lost"
    return "refused" if is_unanswered_move and status.code in _NO_ROOM else None
