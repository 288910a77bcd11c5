"""What a worker keeps of a request, so that it can send it to the next engine."""

import hashlib

import msgspec
from msgspec.structs import replace
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.work import Embed, Generate, Images
from smg_grpc_servicer.recovery.policy import Suspicion

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Generate | Embed).decode
_NO_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}


class Kept:
    """Packed, since a list of token ids takes ten times its size on the wire."""

    __slots__ = ("_images", "_packed", "_prompt", "suspicion")

    def __init__(self, work: Generate | Embed) -> None:
        self._images = _shallow_copy(work.images)
        self._prompt = pb.TokenizedInput(input_ids=work.input_ids).SerializeToString()
        # Copied, since the encoder leaves half as much again unused.
        self._packed = bytes(memoryview(_encode(replace(work, input_ids=[], images=None))))
        self.suspicion = Suspicion()

    def work(self) -> Generate | Embed:
        work: Generate | Embed = _decode(self._packed)
        work.input_ids = list(pb.TokenizedInput.FromString(self._prompt).input_ids)
        work.images = _shallow_copy(self._images)
        return work


def _shallow_copy(images: Images | None) -> Images | None:
    """Moving pixels to /dev/shm takes them out of their tensor."""
    return images and replace(images, pixels=replace(images.pixels))


def fingerprint(work: Generate | Embed) -> bytes:
    """Equal for a request and its retries. Call it once the images have their digests."""
    content = replace(work, key=0, caller_id="", dp_rank=None, trace_headers=None, images=None)
    if isinstance(content, Generate):
        content.stream, content.progress = False, None
    images = [part.digest for part in work.images.parts] if work.images else []
    return hashlib.sha256(msgspec.msgpack.encode([content, images], order="sorted")).digest()


def why_not_continuable(work: Generate | Embed, facts: EngineFacts) -> str:
    """Empty if the tokens after a break would be those of an unbroken run."""
    if isinstance(work, Embed) or facts.continues == "none":
        return "this kind of model cannot go on from a token"
    if work.return_hidden_states:
        return "its hidden states are lost"
    if work.logit_processor:
        return "the state of its logit processor is lost"
    is_penalized = any(work.sampling[name] != unset for name, unset in _NO_PENALTIES.items())
    if is_penalized and facts.continues == "unpenalized":
        return f"SGLang {facts.sglang_version} cannot rebuild its penalties"
    return ""


def tokens_held_back(work: Generate | Embed, facts: EngineFacts) -> int:
    """The most that a scheduler makes before it sends any."""
    if isinstance(work, Embed):
        return 0
    interval: int = work.sampling.get("stream_interval", facts.stream_interval)
    return interval if work.stream else facts.unstreamed_interval
