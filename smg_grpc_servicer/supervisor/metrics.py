"""Our Prometheus series, drawn from the status at the moment of the scrape."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from smg_grpc_servicer import __version__
from smg_grpc_servicer.health.evidence import Load, RankEvidence
from smg_grpc_servicer.health.lifecycle import Phase
from smg_grpc_servicer.health.verdicts import RankState
from smg_grpc_servicer.ipc.reports import WarmupState
from smg_grpc_servicer.proto.status_pb2 import ServerStatus, ShmNamespace
from smg_grpc_servicer.stats import LENGTH_BOUNDS, Histogram
from smg_grpc_servicer.supervisor.engine.restarts import Restarts
from smg_grpc_servicer.supervisor.episodes import Episodes
from smg_grpc_servicer.supervisor.pool import WorkerPool
from smg_grpc_servicer.supervisor.queues import Queue
from smg_grpc_servicer.supervisor.shutdown import Shutdown

_PREFIX = "smg_servicer_"
_LONGEST_CAUSE = 500
# A rate misses the first increment of a series that did not exist before it.
_ALWAYS_EXPOSED_CODES = ("OK", "INTERNAL", "UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")
_FINISH_REASONS = dict.fromkeys(("stop", "length", "abort"), 0)
_IMAGE_TRANSPORTS = ("shared_memory", "inline_shm_full", "inline_unshared", "inline_by_flag")


def own_metrics(
    status: ServerStatus,
    evidence: list[RankEvidence],
    pool: WorkerPool,
    shm: ShmNamespace,
    dropped_log_lines: int,
) -> list[Metric]:
    return [
        *_health(status),
        *_ranks(status, evidence),
        *_workers(status, pool),
        *_shm(shm),
        _single("log_lines_dropped_total", "Lines lost to an unread log.", dropped_log_lines),
    ]


def recovery_metrics(restarts: Restarts, pool: WorkerPool, shutdown: Shutdown) -> list[Metric]:
    failures = [(shutdown.failure[:_LONGEST_CAUSE], 1)] if shutdown.failure else []
    return [
        _family("engine_restarts_total", "Restarts in place.", "cause", restarts.counts.items()),
        _single("requests_held", "Requests that wait for a restart.", pool.held + pool.queued),
        _single(
            "engine_restarts_given_back_total",
            "Restarts that led to a conviction.",
            restarts.given_back,
        ),
        _family(
            "node_suspected",
            "1 if the server exits over failures that no request explains.",
            "node",
            [(shutdown.node, shutdown.blames_the_machine)],
        ),
        _family("failure_info", "Why the server is about to exit.", "cause", failures),
        _single(
            "requests_resumed_total",
            "Requests taken up by a new engine.",
            pool.accounts.stats.resumed,
        ),
        _single(
            "requests_quarantined_total", "Requests found to end the engine.", restarts.quarantined
        ),
    ]


def load_metrics(
    evidence: list[RankEvidence], queues: list[Queue], episodes: Episodes
) -> list[Metric]:
    def by_rank(name: str, meaning: str, values: Iterable[float]) -> Metric:
        return _family(f"scheduler_{name}", meaning, "dp_rank", enumerate(values))

    loads, ranks = [rank.load or Load() for rank in evidence], range(len(evidence))
    blocked = [(rank, "peer", queue.for_a_peer) for rank, queue in enumerate(queues)]
    blocked += [(rank, "restart", queue.for_a_restart) for rank, queue in enumerate(queues)]
    usages = (load.report.get("token_usage", 0.0) for load in loads)
    return [
        by_rank("queued_requests", "Requests that wait for a rank.", (n.for_room for n in queues)),
        _family(
            "scheduler_blocked_requests",
            "Requests whose wait more replicas would not shorten.",
            "dp_rank waits_for",
            blocked,
        ),
        by_rank("running_requests", "Requests in a rank's batch.", (n.running for n in loads)),
        by_rank("kv_usage_ratio", "The share of a rank's KV cache in use.", usages),
        by_rank("stalls_total", "Times that a rank stalled.", (episodes.stalls[r] for r in ranks)),
        by_rank(
            "stalled_seconds_total",
            "Time that a rank was stalled or hung.",
            (episodes.stalled_seconds[rank] for rank in ranks),
        ),
    ]


def _family(name: str, meaning: str, labels: str, samples: Iterable[tuple[object, ...]]) -> Metric:
    """Each sample is its label values, then its value."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(_PREFIX + name, meaning, labels=labels.split())
    for *values, number in samples:
        assert isinstance(number, int | float)
        family.add_metric([str(value) for value in values], float(number))
    return family


def _single(name: str, meaning: str, value: float) -> Metric:
    return _family(name, meaning, "", [(value,)])


def _health(status: ServerStatus) -> Iterator[Metric]:
    info = (__version__, status.instance_id, status.model, 1)
    yield _family("info", "The running server.", "version instance_id model", [info])
    phases = ((phase, phase == status.phase) for phase in get_args(Phase))
    yield _family("phase", "1 for the server's phase.", "phase", phases)
    yield _single("phase_age_seconds", "Time in the current phase.", status.phase_age_seconds)
    verdicts = ((verdict.service, verdict.serving) for verdict in status.verdicts)
    yield _family("health_serving", "1 if a health service says SERVING.", "service", verdicts)
    yield _single("cordoned", "1 while an operator has cordoned the server.", status.cordoned)
    yield _single("paused", "1 while an operator has paused generation.", bool(status.paused))
    weights = [(status.weight_version, status.weights_id, 1)] if status.model else []
    yield _family("weights_info", "The weights being served.", "weight_version weights_id", weights)


def _ranks(status: ServerStatus, evidence: list[RankEvidence]) -> Iterator[Metric]:
    ranks = status.ranks
    states = ((r.dp_rank, state, state == r.state) for r in ranks for state in get_args(RankState))
    yield _family("scheduler_state", "1 for a rank's state.", "dp_rank state", states)
    for field, meaning in (
        ("signal_age_seconds", "Time since a rank's loop was seen to turn."),
        ("progress_age_seconds", "Time since a rank was seen to do work."),
    ):
        ages = ((rank.dp_rank, getattr(rank, field)) for rank in ranks)
        yield _family(f"scheduler_{field}", meaning, "dp_rank", ages)
    signals = (
        (rank.dp_rank, kind, getattr(rank, f"{kind}_signals"))
        for rank in evidence
        for kind in ("requestless", "request_backed")
    )
    yield _family("health_signals_total", "Answers to our probes.", "dp_rank kind", signals)


def _workers(status: ServerStatus, pool: WorkerPool) -> Iterator[Metric]:
    workers = status.warmup.workers
    states = (
        (w.worker, state, state == w.state) for w in workers for state in get_args(WarmupState)
    )
    yield _family("warmup_state", "1 for a worker's warm-up state.", "worker state", states)
    for name, field, meaning in (
        ("start_time_seconds", "start_time_seconds", "Unix time at which a warm-up began."),
        ("duration_seconds", "duration_seconds", "How long a warm-up ran, or has run so far."),
        ("queue_wait_seconds", "queue_wait_seconds", "How long a warm-up waited for the lock."),
        ("steps_done", "steps_done", "Warm-up steps that have finished."),
        ("steps_planned", "steps_total", "Warm-up steps in a worker's plan."),
    ):
        values = ((worker.worker, getattr(worker, field)) for worker in workers)
        yield _family(f"warmup_{name}", meaning, "worker", values)
    errors = ((worker.worker, worker.error[:200], 1) for worker in workers if worker.error)
    yield _family("warmup_error_info", "Why a worker's warm-up failed.", "worker error", errors)
    yield _single("worker_restarts_total", "Workers that died and were replaced.", pool.restarts)


def request_metrics(pool: WorkerPool, latency_bounds: Sequence[float]) -> Iterator[Metric]:
    stats, outcomes = pool.accounts.stats, pool.accounts.outcomes.items()
    yield _family("requests_total", "Requests, by what their callers got.", "outcome", outcomes)
    methods = ("Generate", "Resume", "Embed")
    rpcs = dict.fromkeys(itertools.product(methods, _ALWAYS_EXPOSED_CODES), 0)
    rpcs |= {(method, code): n for method, codes in stats.rpcs.items() for code, n in codes.items()}
    calls = ((*labels, count) for labels, count in rpcs.items())
    yield _family("rpcs_total", "Finished SglangScheduler and Streams calls.", "method code", calls)
    yield _single("requests_in_flight", "Clients' samples being served.", pool.in_flight)
    tokens = [("prompt", stats.prompt_tokens), ("generated", stats.generated_tokens)]
    yield _family("tokens_total", "Tokens of clients' requests.", "kind", tokens)
    yield _single("cached_tokens_total", "Prompt tokens found in the cache.", stats.cached_tokens)
    images = ((path, stats.image_requests.get(path, 0)) for path in _IMAGE_TRANSPORTS)
    yield _family("image_requests_total", "Requests with images.", "transport", images)
    reasons = (_FINISH_REASONS | stats.finish_reasons).items()
    yield _family("finish_reasons_total", "Samples that have finished.", "reason", reasons)
    yield _single("retractions_total", "Times that a sample lost its KV cache.", stats.retractions)
    for name, meaning, histogram in (
        ("time_to_first_token", "Until a stream's first token.", stats.first_token),
        ("time_to_first_output", "Until any request's first token or vector.", stats.first_output),
        ("inter_token_latency", "Between a stream's tokens.", stats.inter_token),
        ("e2e_request_latency", "Until a request has finished.", stats.end_to_end),
        ("queue_time", "In a scheduler's queue, before the first step.", stats.queue_time),
    ):
        yield _histogram(f"{name}_seconds", meaning, histogram, latency_bounds)
    for name, meaning, histogram in (
        ("prompt_length_tokens", "Of each request that got output.", stats.prompt_length),
        ("output_length_tokens", "Of each sample that has finished.", stats.output_length),
    ):
        yield _histogram(name, meaning, histogram, LENGTH_BOUNDS)


def _histogram(name: str, meaning: str, histogram: Histogram, bounds: Sequence[float]) -> Metric:
    edges = [*map(str, bounds), "+Inf"]
    counts = itertools.accumulate(histogram.counts.get(at, 0) for at in range(len(edges)))
    buckets = list(zip(edges, counts, strict=True))
    return HistogramMetricFamily(_PREFIX + name, meaning, buckets, histogram.total)


def _shm(shm: ShmNamespace) -> Iterator[Metric]:
    info = (shm.pid_namespace, shm.shm_namespace_id, shm.args_segment, 1)
    labels = "pid_namespace shm_namespace_id args_segment"
    yield _family("shm_namespace_info", "Which /dev/shm the server uses.", labels, [info])
    yield _single("supervisor_pid", "The supervisor's pid in its namespace.", shm.pid)
    yield _single("shm_size_bytes", "The size of /dev/shm.", shm.size_bytes)
    yield _single("shm_free_bytes", "Free space in /dev/shm.", shm.free_bytes)
    yield _single("shm_segments_owned", "This server's files in /dev/shm.", shm.segments_owned)
    yield _single("shm_segments_swept_total", "Dead servers' files removed.", shm.segments_swept)
