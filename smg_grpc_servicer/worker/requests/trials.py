"""One worker's trials on one engine: each suspect's last steps again, alone, behind a blank.

A replay is a request of its own, whose tokens nobody gets. So it needs no field of the client's to
end after a few steps, and leaves the suspect's stream as it was.
"""

import asyncio
import contextlib
import time
from collections import deque
from typing import NamedTuple

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.work import CONSTRAINT_OPTIONS, PROBE_PREFIX, Embed, Generate
from smg_grpc_servicer.recovery.policy import REPLAYED_TOKENS, Size, tokens_to_replay
from smg_grpc_servicer.worker.requests.inference import Inference
from smg_grpc_servicer.worker.requests.stream import Stream
from smg_grpc_servicer.worker.requests.streams import Streams
from smg_grpc_servicer.worker.warmup_plan import ordinary_tokens

# Seconds that a replay gets beyond its blank's, as for a constraint to compile.
_LEAST_PATIENCE = 10.0
_CHARACTERS_IN_A_TOKEN = 4


class Sent(NamedTuple):
    # None for a blank.
    suspect: Stream | None
    size: Size
    # Whether a failure with it alone in the batch can be laid to it.
    is_proof: bool


class Trials:
    def __init__(self, suspects: list[Stream], streams: Streams, inference: Inference) -> None:
        self._untried = deque(sorted(suspects, key=_likeliest_first))
        self._streams = streams
        self._inference = inference
        # With their scheduler ids. An engine can fail late, over one that has ended here.
        self._newest: deque[tuple[list[str], Sent]] = deque(maxlen=3)
        self._blank: Size | None = None
        self._blank_seconds = 0.0
        self._replays_since_the_blank = 0
        # A constraint that is still being compiled can end the engine beside any later suspect.
        self._is_compiling = False

    @property
    def untried(self) -> int:
        return len(self._untried)

    def in_batch(self, batch: list[str]) -> tuple[list[Sent], bool]:
        """What of ours the failed engine had in hand, and whether it had one and nothing else."""
        in_hand = {rid for rid in batch if not rid.startswith(PROBE_PREFIX)}
        found = [(ids, sent) for ids, sent in self._newest if not in_hand.isdisjoint(ids)]
        return [sent for _, sent in found], len(found) == 1 and in_hand.issubset(found[0][0])

    async def run(self, longest_wait: float) -> None:
        """`longest_wait` is for a request that a sound engine has somehow lost."""
        with contextlib.suppress(TimeoutError):
            while self._untried:
                suspect = self._untried[0]
                if suspect.is_live and suspect.kept:
                    async with asyncio.timeout(longest_wait):
                        await self._try(suspect)
                    suspect.kept.suspicion = suspect.kept.suspicion._replace(is_tried=True)
                self._untried.popleft()
        self._untried.clear()

    async def _try(self, suspect: Stream) -> None:
        assert suspect.kept is not None
        if self._inference.is_quarantined(replay := suspect.kept.work()):
            return
        _make_a_replay(replay, suspect, self._inference.facts)
        size = _size_of(replay)
        if not (self._blank and self._blank.vouches_for(size, self._replays_since_the_blank)):
            await self._run_blank(replay, size)
        self._replays_since_the_blank += 1
        # One that has been stuck before gets all the time that it takes.
        is_new = len(suspect.kept.suspicion.runs) == 1
        patience = _LEAST_PATIENCE + 2 * self._blank_seconds if is_new else None
        is_proof = self._blank is not None and not self._is_compiling
        try:
            async with asyncio.timeout(patience):
                await self._run_alone(replay, Sent(suspect, size, is_proof))
        except TimeoutError:
            # It is aborted by now. If it hangs the engine, nothing else gets in before the verdict.
            await self._run_blank(replay, size)
            self._is_compiling |= isinstance(replay, Generate) and any(
                name in replay.sampling for name in CONSTRAINT_OPTIONS.values()
            )

    async def _run_blank(self, replay: Generate | Embed, size: Size) -> None:
        began, blank = time.monotonic(), _blank_for(replay, size, self._inference.facts)
        has_passed = await self._run_alone(blank, Sent(None, size, not self._is_compiling))
        self._blank, self._replays_since_the_blank = size if has_passed else None, 0
        self._blank_seconds = time.monotonic() - began

    async def _run_alone(self, work: Generate | Embed, sent: Sent) -> bool:
        """Whether it ran to its end."""
        has_passed = False
        with contextlib.suppress(RequestError):
            stream = await self._inference.open_own(work)
            try:
                self._newest.append((self._streams.scheduler_ids(stream), sent))
                await stream.wait(work.samples)
                has_passed = all(s.finish and s.finish.reason != "abort" for s in stream.samples)
            finally:
                self._streams.close(stream)
        if not self._streams.manager.connected:
            # The loss is about to be told, and must find this suspect still untried.
            await asyncio.Event().wait()
        return has_passed


def _likeliest_first(stream: Stream) -> tuple[object, ...]:
    """Most faults are in a prompt, and show at its first step. Then so that few blanks are run."""
    assert stream.kept is not None
    suspicion = stream.kept.suspicion
    rank = next((each.dp_rank or 0 for each in suspicion.in_hand.values()), 0)
    length = stream.samples[0].prompt_tokens + suspicion.position
    return -len(suspicion.runs), suspicion.position > 0, rank, len(suspicion.in_hand), -length


def _make_a_replay(work: Generate | Embed, suspect: Stream, facts: EngineFacts) -> None:
    """Of the samples that were in hand, on the rank that had them."""
    assert suspect.kept is not None
    in_hand = suspect.kept.suspicion.in_hand
    unfinished = [each for each in suspect.samples if each.finish is None]
    samples = [each for each in unfinished if each.index in in_hand] or unfinished[:1]
    work.caller_id, work.is_replay, work.made_by = "", True, suspect.made_by
    ranks = (each.dp_rank for each in in_hand.values())
    work.dp_rank = next((rank for rank in (*ranks, work.dp_rank) if rank is not None), 0)
    if isinstance(work, Generate):
        work.samples, work.further_tokens = len(samples), REPLAYED_TOKENS
        if suspect.kept.obstacle or not all(each.tokens for each in unfinished):
            # It will start over, and a cached prompt would change its usage and hidden states.
            work.cache_key = "replay"
        if facts.continues in ("all", "unpenalized"):
            work.progress = [tokens_to_replay(s.tokens, in_hand.get(s.index)) for s in samples]


def _size_of(replay: Generate | Embed) -> Size:
    tokens = len(replay.input_ids)
    if isinstance(replay, Generate):
        tokens += max(len(each or ()) for each in replay.progress or [[]])
    elif replay.text_pair:
        tokens = sum(map(len, replay.text_pair)) // _CHARACTERS_IN_A_TOKEN + 1
    return Size(replay.dp_rank, replay.samples, tokens)


def _blank_for(replay: Generate | Embed, size: Size, facts: EngineFacts) -> Generate | Embed:
    """It gets as far as the replay, with as many samples, and has nothing of the client's in it."""

    def tokens(count: int) -> list[int]:
        return ordinary_tokens(min(count, facts.max_input_tokens - REPLAYED_TOKENS), facts) or [0]

    if isinstance(replay, Embed):
        return Embed(input_ids=tokens(size.tokens), dp_rank=size.dp_rank, is_warmup=True)
    sampling = {"max_new_tokens": facts.context_length, "min_new_tokens": 0, "ignore_eos": True}
    blank = Generate(
        input_ids=tokens(size.tokens + 1),
        dp_rank=size.dp_rank,
        is_warmup=True,
        sampling=sampling | {"temperature": replay.sampling["temperature"]},
        further_tokens=REPLAYED_TOKENS - 1,
    )
    if size.samples > 1 and replay.progress:
        # Blanks stay out of the prefix cache, so only one sample has the prompt that all shared.
        further = [tokens(len(each or ())) for each in replay.progress[1:]]
        blank.input_ids, blank.progress = tokens(1), [tokens(size.tokens), *further]
        blank.samples, blank.further_tokens = size.samples, REPLAYED_TOKENS
    return blank
