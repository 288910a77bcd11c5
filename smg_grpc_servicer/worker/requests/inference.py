"""The path of one request through a worker. Clients and the warm-up take the same one."""

import contextlib
from collections.abc import AsyncIterator

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import RequestError, invalid
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.work import Embed, Generate
from smg_grpc_servicer.limits.copies import check_copies
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.shm.images import remove_segments
from smg_grpc_servicer.stats import Tally
from smg_grpc_servicer.waiting import wait_for
from smg_grpc_servicer.worker.eager_writer import Write
from smg_grpc_servicer.worker.image_transport import ImageTransport
from smg_grpc_servicer.worker.requests.kept import Kept, fingerprint
from smg_grpc_servicer.worker.requests.request_log import Record
from smg_grpc_servicer.worker.requests.responses import write_responses
from smg_grpc_servicer.worker.requests.streams import Stream, Streams
from smg_grpc_servicer.worker.validation import Revalidator, validate_embed, validate_generate


def blamed() -> RequestError:
    return invalid("this request makes the engine crash or hang, and is refused for an hour")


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
        trace_headers: dict[str, str] | None = None,
        warmup_rank: int | None = None,
        record: Record | None = None,
    ) -> None:
        max_output_bytes = self._settings.max_output_mib << 20
        is_warmup = warmup_rank is not None
        work = validate_generate(request, self.facts, max_output_bytes, is_warmup=is_warmup)
        kept = self._keep(request, work) if warmup_rank is None else None
        # It has a copy of every tensor, and a stream can last for minutes.
        del request
        async with self._running(work, kept, trace_headers, warmup_rank, record) as stream:
            await write_responses(stream, work.caller_id, write)

    async def embed(
        self,
        request: pb.EmbedRequest,
        trace_headers: dict[str, str] | None = None,
        warmup_rank: int | None = None,
        record: Record | None = None,
    ) -> pb.EmbedResponse:
        work = validate_embed(request, self.facts)
        kept = self._keep(request, work) if warmup_rank is None else None
        del request
        async with self._running(work, kept, trace_headers, warmup_rank, record) as stream:
            await stream.wait()
            sample = stream.take_ready()
        if sample.finish is None or sample.finish.reason == "abort":
            raise RequestError("CANCELLED", "the request was aborted")
        vector = sample.finish.embedding
        return pb.EmbedResponse(
            embedding=vector, embedding_dim=len(vector), prompt_tokens=sample.prompt_tokens
        )

    async def send_again(self, stream: Stream, work: Generate | Embed) -> None:
        """Raises RequestError if this engine has less room than the last, and too little."""
        if isinstance(work, Generate) and self.facts.max_sequence_tokens:
            room = self.facts.max_sequence_tokens - len(work.input_ids)
            if work.sampling["max_new_tokens"] > room:
                if room <= max(work.sampling["min_new_tokens"], *stream.token_counts()):
                    raise RequestError("UNAVAILABLE", "the engine restarted with a smaller cache")
                work.sampling["max_new_tokens"] = room
        await wait_for(lambda: not self._streams.is_backed_up)
        if work.images is not None:
            await self._images.prepare(work.images, work.samples)
        if stream.is_live:
            self._streams.start_attempt(stream, work)
        elif work.images is not None:
            remove_segments(work.images.segments)

    def _keep(
        self, request: pb.GenerateRequest | pb.EmbedRequest, work: Generate | Embed
    ) -> Kept | None:
        if not self._keeps:
            return None
        if self._validator is None or self._validator.facts is not self.facts:
            self._validator = Revalidator(self.facts, self._settings.max_output_mib << 20)
        return Kept(request, work.images, self._validator)

    @contextlib.asynccontextmanager
    async def _running(
        self,
        work: Generate | Embed,
        kept: Kept | None,
        trace_headers: dict[str, str] | None,
        warmup_rank: int | None,
        record: Record | None,
    ) -> AsyncIterator[Stream]:
        if record is not None:
            record.note_work(work)
        work.trace_headers = trace_headers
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
            if self.quarantined and counted and fingerprint(work) in self.quarantined:
                raise blamed()
            stream = self._streams.open(work)
            stream.kept = kept
            # The manager has them now, and a stream can last for minutes.
            work.input_ids, work.images = [], None
            try:
                yield stream
            finally:
                if record is not None:
                    record.note_stream(stream, [*map(self._streams.scheduler_ids, stream.attempts)])
                self._streams.close(stream)
        finally:
            self.in_flight -= counted
            if work.images is not None:
                # No scheduler has heard of them.
                remove_segments(work.images.segments)

    async def _make_room(self, samples: int) -> None:
        limit = self._settings.max_inflight_requests
        while self.in_flight + samples > limit:
            if samples > limit or not await self._streams.unread.end_oldest():
                raise RequestError(
                    "RESOURCE_EXHAUSTED",
                    f"this worker is at its --max-inflight-requests of {limit}",
                )
