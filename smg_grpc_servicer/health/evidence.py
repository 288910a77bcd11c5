"""What is known about one data-parallel rank. Every time is monotonic."""

from typing import Any

import msgspec


class Load(msgspec.Struct, kw_only=True):
    """One of a scheduler's load samples."""

    dp_rank: int = 0
    # The scheduler's wall clock. It only tells one sample from the next.
    stamp: float = 0.0
    running: int = 0
    # Queued on the rank itself, without those that wait for a peer.
    queued: int = 0
    # Prompt tokens yet to be prefilled, those of a half-done chunked prefill included.
    queued_tokens: int = 0
    # Waiting for the prefill or decode peer to show up, and for it to move the KV cache.
    awaiting_peer: int = 0
    transferring: int = 0
    # Those of the two kinds above that SGLang counts among its waiting requests.
    queued_for_peer: int = 0
    # The last attempt to admit a request found it waiting for its cached prefix to be fetched.
    waits_on_storage: bool = False
    is_paused: bool = False
    used_tokens: int = 0
    # Counters that rise with prefill and decode steps.
    prefill_work: float = 0.0
    decode_work: float = 0.0
    # Steps that had a request other than a probe in them.
    steps: int = 0
    # Under DP attention, steps that an empty rank runs because another rank has work.
    idle_steps: int = 0
    # Fields of the router's SchedulerLoad, by name.
    report: dict[str, Any] = {}

    @property
    def is_idle(self) -> bool:
        return not (
            self.running
            or self.queued
            or self.queued_tokens
            or self.awaiting_peer
            or self.transferring
        )

    @property
    def only_waits_on_peer(self) -> bool:
        # Transfers and prefetches hold KV memory, so a queue behind them is their doing too.
        return not self.running and bool(
            self.transferring
            or (self.waits_on_storage and self.queued)
            or (self.awaiting_peer and not self.queued)
        )

    def advanced_from(self, earlier: "Load") -> bool:
        # A shrinking queue would not do: our own cancels shrink it.
        return (
            self.steps > earlier.steps
            or (self.idle_steps > earlier.idle_steps and self.is_idle)
            or self.prefill_work > earlier.prefill_work
            or self.decode_work > earlier.decode_work
            or self.used_tokens > earlier.used_tokens
        )


class Maintenance(msgspec.Struct):
    call: str
    since: float
    until: float


class RankEvidence(msgspec.Struct, kw_only=True):
    dp_rank: int
    signal_at: float
    progress_at: float
    # The last moment at which the rank owed no progress.
    excused_at: float
    tokens_at: float | None = None
    probe_sent_at: float | None = None
    probe_error: str = ""
    # Its last numbers were not finite.
    computes_nan: bool = False
    maintenance: Maintenance | None = None
    load: Load | None = None
    load_at: float = 0.0
    load_is_missing: bool = False
    requestless_signals: int = 0
    request_backed_signals: int = 0

    @property
    def owes_progress_since(self) -> float:
        return max(self.progress_at, self.excused_at)
