"""Counts and times clients' requests, for our own series."""

from smg_grpc_servicer.ipc.work import Detail
from smg_grpc_servicer.stats import LENGTH_BOUNDS, Tally
from smg_grpc_servicer.worker.requests.front_end_meter import FrontEndMeter
from smg_grpc_servicer.worker.requests.stream import Sample, Stream


class Meter:
    def __init__(self, tally: Tally, long_gap: float) -> None:
        self._tally = tally
        self._bounds = tally.latency_bounds
        self._long_gap = long_gap
        self.front_end: FrontEndMeter | None = None

    def on_detail(self, sample: Sample, detail: Detail, now: float) -> None:
        """Before the tokens of the same row."""
        stats, stream = self._tally.stats, sample.stream
        if detail.retractions > sample.retractions:
            stats.retractions += detail.retractions - sample.retractions
            sample.retractions = detail.retractions
        if stream.first_token_at or (detail.finish and detail.finish.reason == "abort"):
            return
        if detail.queue_seconds is not None:
            stats.queue_time.observe(self._bounds, detail.queue_seconds)
        if detail.finish is not None:
            self._on_first_output(stream, now)

    def on_tokens(self, sample: Sample, count: int, now: float) -> None:
        stats, stream = self._tally.stats, sample.stream
        stats.generated_tokens += count
        if self.front_end is not None:
            self.front_end.on_tokens(sample, count, now)
        if not sample.last_token_at:
            if not stream.first_token_at:
                self._on_first_output(stream, now)
            if stream.is_incremental:
                stats.first_token.observe(self._bounds, now - stream.started_at)
        # Unless a request streams, its tokens come in bursts of 50, which say nothing of latency.
        elif stream.is_incremental:
            gap = now - sample.last_token_at
            stats.inter_token.observe(self._bounds, gap, count)
            if gap >= self._long_gap:
                stream.long_gap_ended_at = now
        sample.last_token_at = now

    def on_abandoned(self, stream: Stream, now: float) -> None:
        """Leaving its wait out would hide the very requests that were slowest."""
        if not (stream.first_token_at or stream.past):
            self._tally.stats.first_output.observe(self._bounds, now - stream.started_at)

    def on_end(self, stream: Stream, now: float) -> None:
        stats, first = self._tally.stats, stream.samples[0]
        served = [sample for sample in stream.samples if sample.tokens or sample.finish]
        if served:
            stats.prompt_tokens += first.prompt_tokens
            stats.cached_tokens += first.cached_tokens
        if stream.first_token_at and stream.past is None:
            stats.prompt_length.observe(LENGTH_BOUNDS, first.prompt_tokens)
        if stream.has_run_out and stream.past is None:
            stats.end_to_end.observe(self._bounds, now - stream.started_at)
        for sample in served:
            if sample.finish and stream.generates and not (sample.past and sample.past.is_complete):
                reason = sample.finish.reason
                stats.finish_reasons[reason] = stats.finish_reasons.get(reason, 0) + 1
                stats.output_length.observe(LENGTH_BOUNDS, len(sample.tokens))
            if self.front_end is not None:
                self.front_end.on_end(sample, now)

    def _on_first_output(self, stream: Stream, now: float) -> None:
        stream.first_token_at = now
        if stream.past is None:
            self._tally.stats.first_output.observe(self._bounds, now - stream.started_at)
