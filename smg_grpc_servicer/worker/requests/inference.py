"""The path of one request through a worker. Clients and the warm-up take the same one."""

import contextlib
from collections.abc import AsyncIterator, Sequence

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.control.admission import refusal_to_resume
from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.work import Embed, Generate
from smg_grpc_servicer.limits.copies import check_copies
from smg_grpc_servicer.proto.streams_pb2 import ResumeRequest
from smg_grpc_servicer.recovery.moving import CONVICTED, blameless
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.shm.images import remove_segments
from smg_grpc_servicer.stats import Tally
from smg_grpc_servicer.waiting import wait_for
from smg_grpc_servicer.worker.eager_writer import Write
from smg_grpc_servicer.worker.image_transport import ImageTransport
from smg_grpc_servicer.worker.requests.headers import Headers
from smg_grpc_servicer.worker.requests.held import Held
from smg_grpc_servicer.worker.requests.kept import Kept, fingerprint, why_not_continuable
from smg_grpc_servicer.worker.requests.past import Past, read_past
from smg_grpc_servicer.worker.requests.responses import write_responses
from smg_grpc_servicer.worker.requests.stream import Stream
from smg_grpc_servicer.worker.requests.streams import Streams
from smg_grpc_servicer.worker.requests.visits import Visit
from smg_grpc_servicer.worker.validation import Revalidator, validate_embed, validate_generate

_UNFOLLOWED = contextlib.nullcontext()


def blamed(convicted: bytes) -> RequestError:
    """`convicted` is its fingerprint."""
    message = "this request makes the engine crash or hang, and is refused for an hour"
    return RequestError("INVALID_ARGUMENT", message, ((CONVICTED, convicted),))


class Inference:
    def __init__(
        self,
        facts: EngineFacts,
        settings: Settings,
        streams: Streams,
        tally: Tally,
        segment_prefix: str,
    ) -> None:
        self.facts = facts
        # Half of a prefill/decode request is in its peer, which we cannot rewind.
        self._keeps = settings.restarts_allowed(facts.nodes) > 0 and facts.disaggregation == "null"
        self._validator: Revalidator | None = None
        self.held = Held(settings.max_paused_requests)
        self._settings = settings
        self._streams = streams
        self._tally = tally
        inline_reason = None
        if settings.image_transport == "inline":
            inline_reason = "inline_by_flag"
        elif facts.vision is None or not facts.vision.shared_memory:
            inline_reason = "inline_unshared"
        self._images = ImageTransport(segment_prefix, inline_reason)
        # Clients' samples, from validation until their last response is written.
        self.in_flight = 0
        # The fingerprints of requests that have ended an engine.
        self.quarantined: list[bytes] = []

    async def generate(
        self,
        request: pb.GenerateRequest,
        write: Write,
        visit: Visit | None = None,
        warmup_rank: int | None = None,
    ) -> None:
        max_output_bytes = self._settings.max_output_mib << 20
        is_warmup = warmup_rank is not None
        work = validate_generate(request, self.facts, max_output_bytes, is_warmup=is_warmup)
        kept = self._keep(request, work) if warmup_rank is None else None
        # It has a copy of every tensor, and a stream can last for minutes.
        del request
        async with self._running(work, kept, visit, warmup_rank) as stream:
            await write_responses(stream, work.caller_id, write)

    async def resume(self, resume: ResumeRequest, write: Write, visit: Visit) -> None:
        if self.facts.disaggregation != "null":
            message = "a prefill or decode server cannot resume: half of a request is in its peer"
            raise blameless("refused", message, "FAILED_PRECONDITION")
        work = validate_generate(resume.request, self.facts, self._settings.max_output_mib << 20)
        work.resumed_from = resume.weights_id or None
        # First, since another model's tokens need not fit this one's vocabulary.
        if refusal := refusal_to_resume(self._streams.manager.gate, work):
            raise refusal
        past = await read_past(resume, work, self.facts)
        kept = self._keep(resume.request, work)
        del resume
        async with self._running(work, kept, visit, None, past) as stream:
            await write_responses(stream, work.caller_id, write)

    async def embed(
        self,
        request: pb.EmbedRequest,
        visit: Visit | None = None,
        warmup_rank: int | None = None,
    ) -> pb.EmbedResponse:
        work = validate_embed(request, self.facts)
        kept = self._keep(request, work) if warmup_rank is None else None
        del request
        async with self._running(work, kept, visit, warmup_rank) as stream:
            await stream.wait()
            sample = stream.take_ready()
        if sample.finish is None or sample.finish.reason == "abort":
            raise RequestError("CANCELLED", "the request was aborted")
        vector = sample.finish.embedding
        return pb.EmbedResponse(
            embedding=vector, embedding_dim=len(vector), prompt_tokens=sample.prompt_tokens
        )

    async def send_again(self, stream: Stream, work: Generate | Embed) -> None:
        """Raises RequestError. A copy of it may have been convicted while it waited."""
        if self.is_quarantined(work):
            raise blamed(fingerprint(work))
        self._fit(work, stream.token_counts())
        await wait_for(lambda: not self._streams.is_backed_up)
        if work.images is not None:
            await self._images.prepare(work.images, work.samples)
        if stream.is_live:
            self._streams.start_attempt(stream, work)
        elif work.images is not None:
            remove_segments(work.images.segments)

    def is_quarantined(self, work: Generate | Embed, elsewhere: Sequence[bytes] = ()) -> bool:
        convicted = [*self.quarantined, *elsewhere]
        return bool(convicted) and fingerprint(work) in convicted

    async def open_own(self, work: Generate | Embed) -> Stream:
        """For a trial. The caller must close the stream. Raises RequestError."""
        progress = work.progress if isinstance(work, Generate) else None
        self._fit(work, [len(each or ()) for each in progress or [[]]])
        if work.images is not None:
            await self._images.prepare(work.images, work.samples)
        return self._streams.open(work)

    def _keep(
        self, request: pb.GenerateRequest | pb.EmbedRequest, work: Generate | Embed
    ) -> Kept | None:
        if not self._keeps:
            return None
        if self._validator is None or self._validator.facts is not self.facts:
            self._validator = Revalidator(self.facts, self._settings.max_output_mib << 20)
        return Kept(request, work, self.facts, self._validator)

    @contextlib.asynccontextmanager
    async def _running(
        self,
        work: Generate | Embed,
        kept: Kept | None,
        visit: Visit | None,
        warmup_rank: int | None,
        past: Past | None = None,
    ) -> AsyncIterator[Stream]:
        streams, headers = self._streams, visit.headers if visit else Headers()
        if visit is not None:
            visit.note_work(work)
            work.trace_headers = visit.trace_headers
        if warmup_rank is not None:
            work.is_warmup, work.dp_rank = True, warmup_rank
        counted = 0 if work.is_warmup else work.samples
        if self.in_flight + counted > self._settings.max_inflight_requests:
            await self._make_room(counted)
        self.in_flight += counted
        try:
            if work.images is not None:
                transport = await self._images.prepare(work.images, work.samples)
                if counted:
                    self._tally.stats.count_images(transport)
            if isinstance(work, Generate):
                check_copies(work)
            if counted and self.is_quarantined(work, headers.convicted):
                raise blamed(fingerprint(work))
            stream = self._open(work, past, can_wait=kept is not None)
            stream.kept, stream.ticket = kept, headers.ticket
            stream.is_resumable = not (
                kept.obstacle if kept else why_not_continuable(work, self.facts)
            )
            # The manager has them now, and a stream can last for minutes.
            work.input_ids, work.images = [], None
            try:
                with visit.following(stream, stream in self.held) if visit else _UNFOLLOWED:
                    yield stream
            finally:
                self.held.remove(stream)
                streams.close(stream)
        finally:
            self.in_flight -= counted
            if work.images is not None:
                # No scheduler has heard of them.
                remove_segments(work.images.segments)

    def _open(self, work: Generate | Embed, past: Past | None, *, can_wait: bool) -> Stream:
        is_up = self._streams.manager.connected and self.held.may_resume
        if can_wait and self._settings.queues_while_recovering and not is_up:
            self.held.check_room(work.samples)
            stream = self._streams.open_for_later(work, past)
            self.held.add(stream)
            remove_segments(work.images.segments if work.images else ())
        else:
            stream = self._streams.open(work, past)
        if isinstance(work, Generate) and work.stream:
            asked = work.sampling.get("stream_interval", self.facts.stream_interval)
            stream.interval = asked if asked > self.facts.unstreamed_interval else 0
        return stream

    def _fit(self, work: Generate | Embed, made: list[int]) -> None:
        """Raises RequestError if this engine has less room than the last, and too little."""
        if isinstance(work, Generate) and self.facts.max_sequence_tokens:
            room = self.facts.max_sequence_tokens - len(work.input_ids)
            if work.sampling["max_new_tokens"] > room:
                if room <= max(work.sampling["min_new_tokens"], *made):
                    raise RequestError("UNAVAILABLE", "the engine restarted with a smaller cache")
                work.sampling["max_new_tokens"] = room

    async def _make_room(self, samples: int) -> None:
        limit = self._settings.max_inflight_requests
        while self.in_flight + samples > limit:
            if samples > limit or not await self._streams.unread.end_oldest():
                raise RequestError(
                    "RESOURCE_EXHAUSTED",
                    f"this worker is at its --max-inflight-requests of {limit}",
                )
