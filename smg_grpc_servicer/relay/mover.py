"""Gives the streams that need one a new replica, a few at a time.

A moved stream's prompt and output are computed again, and a scheduler does that ahead of its
running batch. So each replica gets only so many tokens of such work at once, and its own streams
take a step between two lots.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from smg_grpc_servicer.relay.fleet import Fleet, Need
from smg_grpc_servicer.relay.replica import Replica

# What a stream counts for at least.
_LEAST_TOKENS = 256
# An unstreamed request does not show when its prefill is over. This is a guess on the slow side.
_SECONDS_FOR_A_PREFILL = 0.5
_SECONDS_FOR_A_TOKEN = 1 / 4000


class Place:
    """A share of one replica's prefills."""

    def __init__(self, replica: Replica, tokens: int, on_release: Callable[[], None]) -> None:
        self.replica = replica
        self._on_release: Callable[[], None] | None = on_release
        seconds = _SECONDS_FOR_A_PREFILL + tokens * _SECONDS_FOR_A_TOKEN
        self._timer = asyncio.get_running_loop().call_later(seconds, self.release)

    def release(self) -> None:
        self._timer.cancel()
        on_release, self._on_release = self._on_release, None
        if on_release is not None:
            on_release()


class Candidate(Protocol):
    def shuns(self, replica: Replica) -> bool: ...

    def take(self, place: Place) -> None: ...


class Mover:
    def __init__(self, fleet: Fleet, tokens_at_once: int) -> None:
        self._fleet = fleet
        self._tokens_at_once = tokens_at_once
        # In the order of their arrival, with their tokens.
        self._queues: dict[Need, dict[Candidate, int]] = {}
        self._needs: dict[Candidate, Need] = {}
        self._under_way: Counter[Replica] = Counter()
        self._is_due = False

    def __len__(self) -> int:
        return len(self._needs)

    def __contains__(self, candidate: Candidate) -> bool:
        return candidate in self._needs

    def add(self, candidate: Candidate, need: Need, tokens: int) -> None:
        self.remove(candidate)
        self._needs[candidate] = need
        self._queues.setdefault(need, {})[candidate] = max(tokens, _LEAST_TOKENS)
        self.look_soon()

    def remove(self, candidate: Candidate) -> None:
        if (need := self._needs.pop(candidate, None)) is not None:
            del self._queues[need][candidate]
            if not self._queues[need]:
                del self._queues[need]

    def look_soon(self) -> None:
        if self._queues and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._give_places)

    def _give_places(self) -> None:
        self._is_due = False
        for need, queue in list(self._queues.items()):
            fit = self._fleet.fit_for(need)
            for candidate, tokens in list(queue.items()) if fit else ():
                willing = [each for each in fit if not candidate.shuns(each)]
                if free := [each for each in willing if self._has_room(each, tokens)]:
                    self.remove(candidate)
                    candidate.take(self._place(min(free, key=lambda each: each.load), tokens))
                elif willing:
                    # Or short streams would keep a long one waiting.
                    break

    def _has_room(self, replica: Replica, tokens: int) -> bool:
        under_way = self._under_way[replica]
        return not under_way or under_way + tokens <= self._tokens_at_once

    def _place(self, replica: Replica, tokens: int) -> Place:
        def release() -> None:
            self._under_way -= Counter({replica: tokens})
            self.look_soon()

        self._under_way[replica] += tokens
        replica.arrivals += 1
        return Place(replica, tokens, release)
