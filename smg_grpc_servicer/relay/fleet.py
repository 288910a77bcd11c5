"""The replicas that a stream can move to, and the requests that none of them may be sent."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from smg_grpc_servicer.recovery.moving import CONVICTED, FINGERPRINT_BYTES
from smg_grpc_servicer.recovery.policy import Quarantine
from smg_grpc_servicer.relay.replica import Metadata, Replica

# They travel in a header of each request, and gRPC takes 8 KiB of headers.
_MOST_CONVICTED = 64


class Need(NamedTuple):
    """What a replica must have, to take a stream."""

    lora_id: str
    weights_id: str


class Fleet:
    def __init__(self) -> None:
        # By address.
        self.replicas: dict[str, Replica] = {}
        self._quarantine = Quarantine()

    @property
    def has_a_ready_replica(self) -> bool:
        return any(each.condition == "ready" for each in self.replicas.values())

    def fit_for(self, need: Need) -> list[Replica]:
        return [
            each
            for each in self.replicas.values()
            if each.condition == "ready" and each.weights_ids.get(need.lora_id) == need.weights_id
        ]

    def note_convictions(self, fingerprints: Iterable[bytes]) -> None:
        """They outlast the replica that made them."""
        now = time.monotonic()
        known = set(self._quarantine.current(now))
        for each in fingerprints:
            if each not in known and len(each) == FINGERPRINT_BYTES:
                self._quarantine.add(each, now)

    def convictions_header(self) -> Metadata:
        """Only a replica can tell a request's fingerprint, so each request takes the list along."""
        newest = self._quarantine.current(time.monotonic())[-_MOST_CONVICTED:]
        return [(CONVICTED, b"".join(newest))] if newest else []
