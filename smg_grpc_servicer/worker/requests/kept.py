"""What a worker keeps of a request, so that it can send it to the next engine."""

import hashlib
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.work import Embed, Generate, Images
from smg_grpc_servicer.recovery.policy import Suspicion

_UNSUSPECTED = Suspicion()
_NO_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}


class Kept:
    """The request as it came, since its list of token ids takes ten times as much."""

    __slots__ = ("_images", "_message", "_validate", "obstacle", "suspicion")

    def __init__(
        self,
        request: Any,
        work: Generate | Embed,
        facts: EngineFacts,
        validate: Callable[[bytes], Generate | Embed],
    ) -> None:
        """Takes from `request` what is not needed again, or is kept elsewhere."""
        request.ClearField("mm_inputs")
        if request.HasField("tokenized"):
            request.tokenized.ClearField("original_text")
        self._message: bytes = request.SerializeToString()
        self._images = _shallow_copy(work.images)
        self._validate = validate
        # Known now, so that a crash needs no request parsed.
        self.obstacle = why_not_continuable(work, facts)
        self.suspicion = _UNSUSPECTED

    def work(self) -> Generate | Embed:
        work = self._validate(self._message)
        work.images = _shallow_copy(self._images)
        return work


def _shallow_copy(images: Images | None) -> Images | None:
    """Moving pixels to /dev/shm takes them out of their tensor."""
    return images and replace(images, pixels=replace(images.pixels))


def fingerprint(work: Generate | Embed) -> bytes:
    """Equal for a request and its retries. Call it once the images have their digests."""
    content = replace(work, key=0, caller_id="", dp_rank=None, trace_headers=None, images=None)
    content.is_retry, content.made_by, content.resumed_from = False, None, None
    if isinstance(content, Generate):
        content.stream, content.progress = False, None
    images = [part.digest for part in work.images.parts] if work.images else []
    return hashlib.sha256(msgspec.msgpack.encode([content, images], order="sorted")).digest()


def why_not_continuable(work: Generate | Embed, facts: EngineFacts) -> str:
    """Empty if the tokens after a break would be those of an unbroken run."""
    if isinstance(work, Embed) or facts.continues == "none":
        return "this kind of model cannot go on from a token"
    if facts.continues == "disabled":
        return "--disable-patches has continuations"
    if facts.disaggregation != "null":
        return "half of it is in a prefill or decode peer"
    if work.return_hidden_states:
        return "its hidden states are lost"
    if work.logit_processor:
        return "the state of its logit processor is lost"
    is_penalized = any(work.sampling[name] != unset for name, unset in _NO_PENALTIES.items())
    if is_penalized and facts.continues == "unpenalized":
        return f"SGLang {facts.sglang_version} cannot rebuild its penalties"
    return ""
