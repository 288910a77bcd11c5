"""What the relay keeps of a stream: its request, and the responses that it has passed on."""

from collections import defaultdict
from collections.abc import Callable

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.proto.streams_pb2 import ResponseWeights, ResumeRequest
from smg_grpc_servicer.rpc.request_size import PARSED_BYTES

# A response of one token takes about 80 bytes, and its share of a merged one about 6.
_FOLD_AT_BYTES = 2048
# A replica parses no more than it would for a Generate, and the prompt needs some of that.
_MOST_RESPONSE_BYTES = PARSED_BYTES * 3 // 4


class Budget:
    def __init__(self, limit: int, on_overflow: Callable[[], None]) -> None:
        self._limit = limit
        self.on_overflow = on_overflow
        self.used = 0

    def take(self, size: int) -> bool:
        fits = self.used + size <= self._limit
        self.used += size * fits
        return fits


class Transcript:
    """Serialized messages that are joined parse as one, so a sample's chunks merge by joining."""

    __slots__ = (
        *("_budget", "_chunks", "_recent", "_recent_bytes", "_request", "_size"),
        *("completed", "is_whole", "weights_id"),
    )

    def __init__(self, request: bytes, budget: Budget) -> None:
        self._budget = budget
        self._request = request
        self._size = self._recent_bytes = 0
        self._recent: list[bytes] = []
        self._chunks: defaultdict[int, bytearray] = defaultdict(bytearray)
        # False once it has outgrown the budget.
        self.is_whole = True
        # These two are as of the last `fold`. The id is None before the first response.
        self.completed: set[int] = set()
        self.weights_id: str | None = None
        self._grow(len(request))

    def add(self, response: bytes) -> None:
        self._recent.append(response)
        self._recent_bytes += len(response)
        if self._recent_bytes >= _FOLD_AT_BYTES:
            self.fold()

    def fold(self) -> None:
        recent, self._recent, self._recent_bytes = self._recent, [], 0
        if not (recent and self.is_whole):
            return
        named = ResponseWeights.FromString(b"".join(recent))
        self.weights_id = (
            named.weights_id if named.HasField("weights_id") else self.weights_id or ""
        )
        by_sample = defaultdict(list)
        for encoded in recent:
            response = pb.GenerateResponse.FromString(encoded)
            if response.HasField("complete"):
                self.completed.add(response.complete.index)
            else:
                by_sample[response.chunk.index].append(encoded)
        for index, chunks in by_sample.items():
            merged = pb.GenerateResponse.FromString(b"".join(chunks)).SerializeToString()
            self._chunks[index] += merged
            if not self._grow(len(merged)):
                return

    def request(self) -> pb.GenerateRequest:
        """Raises DecodeError."""
        request: pb.GenerateRequest = pb.GenerateRequest.FromString(self._request)
        return request

    def unfinished(self) -> dict[int, pb.GenerateResponse]:
        """By sample, all of its chunks as one."""
        self.fold()
        return {
            index: pb.GenerateResponse.FromString(bytes(chunks))
            for index, chunks in self._chunks.items()
            if index not in self.completed
        }

    def resume_request(self, weights_id: str) -> bytes:
        request, responses = self.request(), list(self.unfinished().values())
        if sum(each.ByteSize() for each in responses) > _MOST_RESPONSE_BYTES:
            # They would only be repeated in `complete`, which has no room for that many.
            for each in responses:
                each.chunk.ClearField("output_logprobs")
                each.chunk.ClearField("input_logprobs")
        responses += [
            pb.GenerateResponse(request_id=request.request_id, complete={"index": index})
            for index in self.completed
        ]
        resume = ResumeRequest(request=request, responses=responses, weights_id=weights_id)
        return resume.SerializeToString()

    def aborted_completes(self) -> list[bytes]:
        """What a replica would send for an Abort."""
        request, chunks, completes = self.request(), self.unfinished(), []
        for index in sorted({0, *range(request.sampling_params.n), *chunks} - self.completed):
            chunk = chunks.get(index, pb.GenerateResponse()).chunk
            complete = pb.GenerateComplete(
                index=index,
                finish_reason="abort",
                output_ids=chunk.token_ids,
                prompt_tokens=chunk.prompt_tokens or len(request.tokenized.input_ids),
                completion_tokens=chunk.completion_tokens,
                cached_tokens=chunk.cached_tokens,
                reasoning_tokens=chunk.reasoning_tokens,
            )
            completes.append(pb.GenerateResponse(request_id=request.request_id, complete=complete))
        return [each.SerializeToString() for each in completes]

    def close(self) -> None:
        self._budget.used -= self._size
        self._size, self._request = 0, b""
        self._chunks.clear()

    def _grow(self, size: int) -> bool:
        if self._budget.take(size):
            self._size += size
        else:
            self.is_whole = False
            self._budget.on_overflow()
            self.close()
        return self.is_whole
