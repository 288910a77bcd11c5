"""What passes between the relay's coordinator and its carriers, which have its ports."""

from typing import Literal

import msgspec

from smg_grpc_servicer.recovery.moving import Excuse

# unwatched: it answers, but cannot tell its state. Its streams pass through, and stay there.
Condition = Literal["starting", "ready", "unready", "unreachable", "frozen", "unwatched"]
MoveCause = Literal["lost", "frozen", "restart"] | Excuse
LossCause = Literal[
    "no_sibling", "too_many_losses", "not_resumable", "unprotected", "handed_back", "shutdown"
]


class Source(msgspec.Struct, frozen=True):
    """One entry of --replicas."""

    host: str
    port: int


class RelaySettings(msgspec.Struct, tag=True, frozen=True, kw_only=True):
    replicas: list[Source] = []
    port: int = 31000
    discovery_file: str | None = None
    metrics_host: str = "127.0.0.1"
    # 0 lets the kernel choose, and None turns the port off.
    metrics_port: int | None = 29002
    workers: int = 1
    # A replica that loads for ten minutes has to be back within it.
    move_timeout: float = 1800.0
    freeze_timeout: float = 10.0
    max_replica_losses: int = 2
    move_tokens: int = 16_384
    max_kept_mib: int = 1024
    max_message_mib: int = 256
    drain_timeout: float = 60.0
    log_level: str = "info"
    log_format: str = "text"
    api_key: str | None = None
    # The contents of --ca-cert, --key and --cert, if the replicas use TLS.
    tls: tuple[bytes | None, bytes | None, bytes | None] | None = None


class Route(msgspec.Struct, frozen=True):
    address: str
    # The host as --replicas has it, which a certificate must name.
    name: str
    port: int
    # The number of the carrier that listens on that port.
    carrier: int


class Layout(msgspec.Struct, tag=True):
    routes: list[Route]


class Drain(msgspec.Struct, tag=True):
    """Take no more calls, and exit when the last has ended or `seconds` have passed."""

    seconds: float


class Counts(msgspec.Struct):
    """What has happened since the last report."""

    moved: dict[MoveCause, int] = {}
    lost: dict[LossCause, int] = {}
    unprotected: int = 0
    abandoned: int = 0

    def count_move(self, cause: MoveCause) -> None:
        self.moved[cause] = self.moved.get(cause, 0) + 1

    def count_loss(self, cause: LossCause) -> None:
        self.lost[cause] = self.lost.get(cause, 0) + 1


class CarrierReport(msgspec.Struct, tag=True):
    counts: Counts
    streams: int
    waiting: int
    kept_bytes: int
    # By address, for the replicas whose ports it has open.
    conditions: dict[str, Condition]
