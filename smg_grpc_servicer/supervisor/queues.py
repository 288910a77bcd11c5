"""How many requests wait for each rank, also while its scheduler cannot say."""

from typing import NamedTuple

from smg_grpc_servicer.health.evidence import RankEvidence

# An idle scheduler that sleeps publishes once a second.
_STALE_AFTER = 1.25


class Queue(NamedTuple):
    """A rank's waiting samples. More replicas would help only the first kind."""

    for_room: int = 0
    for_a_peer: int = 0
    for_a_restart: int = 0


def split_queue(depth: int, rank: RankEvidence, *, is_restarting: bool) -> Queue:
    if is_restarting:
        return Queue(for_a_restart=depth)
    for_a_peer = min(depth, rank.load.queued_for_peer) if rank.load else 0
    return Queue(depth - for_a_peer, for_a_peer)


def queue_depths(
    evidence: list[RankEvidence], unfinished: int, now: float, *, is_gated: bool
) -> list[int]:
    """`unfinished` counts the workers' samples. Those that no load sample shows are shared among
    the ranks that take nothing in, since all others would have shown them by now."""
    depths, deaf = [], []
    for position, rank in enumerate(evidence):
        load = rank.load
        depths.append(load.report.get("num_waiting_reqs", load.queued) if load else 0)
        unfinished -= depths[-1] + (load.running if load else 0)
        if is_gated or load is None or now - rank.load_at > _STALE_AFTER:
            deaf.append(position)
    for number, position in enumerate(deaf):
        depths[position] += (max(0, unfinished) + number) // len(deaf)
    return depths


def add_to_queues(evidence: list[RankEvidence], behind_siblings: int) -> None:
    """No scheduler knows of these yet. Each waits behind a sample that one of the busy ones has."""
    loads = [rank.load for rank in evidence if rank.load and not rank.load.is_idle]
    for number, load in enumerate(loads if behind_siblings else ()):
        waiting = load.report.get("num_waiting_reqs", load.queued)
        load.report["num_waiting_reqs"] = waiting + (behind_siblings + number) // len(loads)
