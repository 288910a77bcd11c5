"""Turns what a rank is seen to do into evidence, and says when it needs a probe."""

from smg_grpc_servicer.health.evidence import Load, Maintenance, RankEvidence

# A loop with nothing it can run publishes a load sample every 50 ms.
_SPINNING_SHOWS_WITHIN = 0.1


class RankTracker:
    def __init__(self, dp_rank: int, stall_timeout: float, now: float) -> None:
        self.evidence = RankEvidence(
            dp_rank=dp_rank, signal_at=now, progress_at=now, excused_at=now
        )
        self._stall_timeout = stall_timeout
        self._quiet_since = now
        self._unexplained_ack_at: float | None = None

    def probe_is_due(self, now: float) -> bool:
        return (
            self.evidence.probe_sent_at is None
            and now - self._quiet_since >= self._stall_timeout / 2
        )

    def probe_sent(self, now: float) -> None:
        self.evidence.probe_sent_at = now

    def saw_signal(self, now: float) -> None:
        self.evidence.signal_at = now

    def saw_work(self, now: float) -> None:
        """New tokens, or a request that finished without error."""
        evidence = self.evidence
        evidence.signal_at = evidence.progress_at = evidence.tokens_at = self._quiet_since = now
        evidence.probe_error = ""

    def saw_health_signal(self, now: float, *, request_backed: bool) -> None:
        self.evidence.signal_at = now
        if request_backed:
            self.evidence.request_backed_signals += 1
        else:
            self.evidence.requestless_signals += 1

    def probe_finished(self, now: float, error: str = "") -> None:
        self._probe_answered(now)
        self.evidence.probe_error = error
        if not error:
            self.evidence.progress_at = now

    def probe_acknowledged(self, now: float) -> None:
        """The rank was too busy to run the probe. The next load samples tell with what."""
        self._probe_answered(now)
        self._unexplained_ack_at = now

    def saw_load(self, load: Load | None, now: float) -> None:
        """Call this at every poll, with the rank's newest sample even if it is not new."""
        evidence = self.evidence
        earlier = evidence.load
        if load is None or (earlier is not None and load.stamp == earlier.stamp):
            # No sample since the acknowledgement: a slow batch sent it, not a spinning loop.
            ack_at = self._unexplained_ack_at
            if ack_at is not None and now - ack_at >= _SPINNING_SHOWS_WITHIN:
                self._explain_ack(by_batch=True)
            return
        evidence.load = load
        evidence.load_at = evidence.signal_at = now
        self._explain_ack(by_batch=load.running > 0)
        # A failing probe takes KV memory too, for a moment.
        if earlier is not None and load.advanced_from(earlier) and not self._probes_fail_on(load):
            evidence.progress_at = now
        if load.only_waits_on_peer or (load.is_idle and self._may_rest(now)):
            evidence.excused_at = now

    def maintenance_began(self, call: str, budget: float, now: float) -> None:
        # A call must not hide a stall that was there before it.
        if now - self.evidence.owes_progress_since < self._stall_timeout:
            self.evidence.maintenance = Maintenance(call, now, now + budget)

    def maintenance_ended(self, now: float) -> None:
        """Stop the rank's clock for as long as the call took."""
        evidence = self.evidence
        if evidence.maintenance is not None:
            took = now - evidence.maintenance.since
            evidence.excused_at = min(now, evidence.owes_progress_since + took)
            evidence.maintenance = None

    def _probe_answered(self, now: float) -> None:
        self.evidence.signal_at = self._quiet_since = now
        self.evidence.probe_sent_at = None

    def _explain_ack(self, *, by_batch: bool) -> None:
        if by_batch and self._unexplained_ack_at is not None:
            self.evidence.progress_at = max(self.evidence.progress_at, self._unexplained_ack_at)
        self._unexplained_ack_at = None

    def _probes_fail_on(self, load: Load) -> bool:
        return bool(self.evidence.probe_error) and not load.queued_tokens and not load.running

    def _may_rest(self, now: float) -> bool:
        """An empty queue excuses only a rank that has lately shown that it can work."""
        evidence = self.evidence
        return (
            evidence.probe_sent_at is None
            and not evidence.probe_error
            and now - evidence.progress_at < self._stall_timeout
        )
