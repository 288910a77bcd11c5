"""What a relay and a replica tell each other in headers and trailers."""

from typing import Literal

from smg_grpc_servicer.errors import Code, RequestError

# A header: the caller's name for this call, by which ReplicaState says that it may leave.
TICKET = "smg-servicer-ticket"
# A header, with the fingerprints that any replica has convicted. And the trailer of a conviction.
CONVICTED = "smg-servicer-convicted-bin"
FINGERPRINT_BYTES = 32
# A trailer: the request is not why it ended here, so another replica can safely take it.
BLAMELESS = "smg-servicer-blameless"

# refused: no engine has seen it. drain: the server has stopped. stall: see --release-on-stall.
Excuse = Literal["refused", "drain", "stall"]


def blameless(excuse: Excuse, message: str, code: Code = "UNAVAILABLE") -> RequestError:
    return RequestError(code, message, ((BLAMELESS, excuse),))


def split_fingerprints(joined: bytes) -> list[bytes]:
    return [joined[at : at + FINGERPRINT_BYTES] for at in range(0, len(joined), FINGERPRINT_BYTES)]
