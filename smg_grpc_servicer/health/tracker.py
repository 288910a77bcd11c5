"""Turns what a rank is seen to do into evidence, and says when it needs a probe.

A rank owes progress since the later of two times, and the verdict is the age of that debt:

- `progress_at` moves when it does work: tokens, a step with requests in it, a probe that ran.
- `excused_at` moves while it need not work: it is empty and has lately passed a probe, it waits
  for a peer or for storage, a control call of ours blocks it, its loop turns in a pause that we
  ordered, or we were not running to see.

Four more times explain a verdict or schedule a probe, and never decide one:

- `signal_at`: anything came from the rank, so its loop turns.
- `tokens_at`: a client got output, which tells `busy` from `idle`.
- `load_at`: its newest load sample was first seen.
- `probe_sent_at`: the oldest probe that is still unanswered left.
"""

import math

from smg_grpc_servicer.health.evidence import Load, Maintenance, RankEvidence


class RankTracker:
    def __init__(self, dp_rank: int, stall_timeout: float, now: float) -> None:
        self.evidence = RankEvidence(
            dp_rank=dp_rank, signal_at=now, progress_at=now, excused_at=now, load_at=now
        )
        self._stall_timeout = stall_timeout
        # The last output to a client, or the last probe's departure or answer.
        self._quiet_since = now
        # An acknowledgement that waits for a load sample to say what the rank was busy with.
        self._unexplained_ack_at: float | None = None
        # Our control call that the rank has not answered.
        self._call: Maintenance | None = None
        # Until then, steps prove nothing: their numbers were seen not to be finite.
        self._distrusted_until = -math.inf
        self.may_pause = False

    def probe_is_due(self, now: float) -> bool:
        # A probe is lost if the loop goes on turning without it. A silent loop still has it.
        seen_until = now if self.evidence.probe_sent_at is None else self.evidence.load_at
        return seen_until - self._quiet_since >= self._stall_timeout / 2

    def probe_sent(self, now: float) -> None:
        self._quiet_since = now
        if self.evidence.probe_sent_at is None:
            self.evidence.probe_sent_at = now

    def saw_signal(self, now: float) -> None:
        self.evidence.signal_at = now

    def saw_work(self, now: float) -> None:
        """New tokens, or a request that finished without error."""
        evidence = self.evidence
        evidence.signal_at = evidence.progress_at = evidence.tokens_at = self._quiet_since = now
        evidence.probe_error = ""
        evidence.computes_nan = False

    def saw_nan(self, now: float, *, in_probe: bool) -> None:
        """A probe, or a request that brought no numbers of its own, gave NaN or infinity."""
        # A client's prompt may just overflow, so it casts doubt only until a probe is due.
        until = math.inf if in_probe else now + self._stall_timeout / 2
        earlier = self._distrusted_until if self.evidence.computes_nan else -math.inf
        self._distrusted_until = max(earlier, until)
        self.evidence.computes_nan = True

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
            self.evidence.computes_nan = False

    def probe_acknowledged(self, now: float) -> None:
        """The rank was too busy to run the probe. Its load samples tell with what."""
        self._probe_answered(now)
        self._unexplained_ack_at = now

    def saw_load(self, load: Load | None, now: float) -> None:
        """Call this at every poll, with the rank's newest sample even if it is not new."""
        evidence = self.evidence
        if load is None:
            evidence.load_is_missing = now - evidence.load_at >= self._stall_timeout / 2
            return
        evidence.load_is_missing = False
        earlier = evidence.load
        if earlier is None or load.stamp != earlier.stamp:
            evidence.load = load
            evidence.load_at = evidence.signal_at = now
            self._weigh_sample(load, earlier or load, now)
            self._loop_turned(now)
        ack_at, self._unexplained_ack_at = self._unexplained_ack_at, None
        is_recent = now - evidence.load_at < self._stall_timeout
        if ack_at is not None and load.running and is_recent and self._trusts_steps(now):
            evidence.progress_at = max(evidence.progress_at, ack_at)

    def call_sent(self, call: str, budget: float, now: float) -> None:
        """It excuses the rank only once a sample shows that the loop lived to take it up."""
        self._call = Maintenance(call, now, now + budget)

    def call_answered(self, now: float) -> None:
        self._call = None
        self.maintenance_ended(now)

    def maintenance_began(self, call: str, budget: float, now: float) -> None:
        # A call must not hide a stall that was there before it.
        if now - self.evidence.owes_progress_since < self._stall_timeout:
            self.evidence.maintenance = Maintenance(call, now, now + budget)

    def maintenance_ended(self, now: float) -> None:
        """Stop the rank's clock for as long as the call blocked its loop."""
        maintenance, self.evidence.maintenance = self.evidence.maintenance, None
        # The gaps between a turning loop's samples must not add up to an excuse.
        if maintenance is not None and now - maintenance.since >= self._stall_timeout / 4:
            self._excuse(now - maintenance.since, now)

    def was_not_watched(self, seconds: float, now: float) -> None:
        """Our own process has not run for this long."""
        if (maintenance := self.evidence.maintenance) is not None:
            maintenance.since += seconds
            maintenance.until += seconds
        self._excuse(seconds, now)

    def _weigh_sample(self, load: Load, earlier: Load, now: float) -> None:
        evidence = self.evidence
        # A failing probe takes KV memory too, for a moment.
        probes_fail = evidence.probe_error and not load.queued_tokens and not load.running
        if load.advanced_from(earlier) and not probes_fail and self._trusts_steps(now):
            evidence.progress_at = now
        waits = load.only_waits_on_peer and self._trusts_steps(now)
        if waits or (load.is_paused and self.may_pause) or (load.is_idle and self._may_rest(now)):
            evidence.excused_at = now

    def _loop_turned(self, now: float) -> None:
        """A call blocks the loop from its last turn, if at all."""
        self.maintenance_ended(now)
        if self._call is not None and now < self._call.until:
            self.maintenance_began(self._call.call, self._call.until - now, now)

    def _excuse(self, seconds: float, now: float) -> None:
        self.evidence.excused_at = min(now, self.evidence.owes_progress_since + seconds)

    def _probe_answered(self, now: float) -> None:
        self.evidence.signal_at = self._quiet_since = now
        self.evidence.probe_sent_at = None

    def _trusts_steps(self, now: float) -> bool:
        return not self.evidence.computes_nan or now >= self._distrusted_until

    def _may_rest(self, now: float) -> bool:
        """An empty queue excuses only a rank that has lately shown that it can work."""
        evidence = self.evidence
        return (
            evidence.probe_sent_at is None
            and not evidence.probe_error
            and now - evidence.progress_at < self._stall_timeout
        )
