"""How large a request may be, for a given model."""

from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.rpc.request_size import PARSED_BYTES
from smg_grpc_servicer.settings import Settings

# Its id, and its share of `original_text`.
_BYTES_PER_PROMPT_TOKEN = 16
# gRPC copies a message twice to hand it over, while every stream waits. Only its own refusal is
# free, and that has a status which the router retries. Up to this size the copies are cheap.
_READ_TO_BE_REFUSED = 32 << 20


def parsed_bytes(facts: EngineFacts | None) -> int:
    """The limit on all but a request's tensors and images. `facts` is None while loading."""
    return PARSED_BYTES + (facts.context_length * _BYTES_PER_PROMPT_TOKEN if facts else 0)


def received_bytes(facts: EngineFacts | None, settings: Settings) -> int:
    """gRPC's own limit."""
    by_flag = settings.max_message_mib << 20
    if facts is None or facts.vision is not None:
        return by_flag
    return min(by_flag, max(_READ_TO_BE_REFUSED, parsed_bytes(facts)))
