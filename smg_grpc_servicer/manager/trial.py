"""A short request to every rank, which shows whether new weights give finite numbers."""

import itertools

from smg_grpc_servicer.ipc.work import WARMUP_PREFIX, Embed, Finish, Generate
from smg_grpc_servicer.manager.engine import Engine
from smg_grpc_servicer.waiting import wait_for

# Not a probe, which a rank with a queue would only acknowledge. Like a warm-up, it is not cached.
TRIAL_PREFIX = f"{WARMUP_PREFIX}trial"
_PROMPT = [10, 11, 12, 13]


class Trial:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._numbers = itertools.count()
        self._finishes: dict[str, Finish | None] = {}

    async def run(self, patience: float) -> str:
        """Empty, or what went wrong."""
        finishes = self._finishes = {}
        for rank in range(self._engine.facts.dp_size):
            rid = f"{TRIAL_PREFIX}{next(self._numbers):011x}"
            finishes[rid] = None
            self._engine.submit(rid, self._work(rank), 0)
        await wait_for(lambda: all(finishes.values()), patience)
        for rid, finish in finishes.items():
            if finish is None:
                self._engine.abort(rid)
        for finish in finishes.values():
            if finish is None:
                return f"a trial request got no answer within {patience:g} s"
            # A queue that is full of retracted requests says nothing of the weights.
            if finish.reason == "abort" and finish.code != "RESOURCE_EXHAUSTED":
                return f"a trial request failed: {finish.message}"
        return ""

    def on_finished(self, rid: str, finish: Finish) -> None:
        if rid in self._finishes:
            self._finishes[rid] = finish

    def _work(self, rank: int) -> Generate | Embed:
        facts = self._engine.facts
        prompt = [token % facts.vocab_size for token in _PROMPT]
        if not facts.is_generation:
            return Embed(input_ids=prompt, dp_rank=rank, is_warmup=True)
        # The second comes from a decode step, which is all that a decode server computes.
        tokens = 1 if facts.disaggregation == "prefill" else 2
        sampling = {"max_new_tokens": tokens, "temperature": 0.0, "ignore_eos": True}
        return Generate(input_ids=prompt, dp_rank=rank, sampling=sampling, is_warmup=True)
