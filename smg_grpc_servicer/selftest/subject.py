"""All that a check works with."""

import random
from dataclasses import dataclass
from typing import Any

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.selftest.findings import DoesNotApplyError
from smg_grpc_servicer.selftest.offline import Offline
from smg_grpc_servicer.selftest.server import Server

TEXTS = [
    "The river rose all night, and by morning the",
    "To bake a loaf of bread, first",
    "def binary_search(items, wanted):",
    "The three largest planets of the solar system are",
    "Dear neighbours, next Saturday we will",
    "A train leaves at noon and travels 80 km each hour. After three hours it has",
    "Am Ende der Straße steht ein altes Haus, in dem",
    "The committee met twice last year. Its report, which nobody read, said that",
]


@dataclass
class Subject:
    server: Server
    offline: Offline
    model: pb.GetModelInfoResponse
    args: dict[str, Any]
    # The tokens of TEXTS.
    texts: list[list[int]]
    # Before the server started, or why that is not known.
    idle_gpu_mib: list[int] | str

    @property
    def prompts(self) -> list[list[int]]:
        return self.texts[: self.most_at_once]

    @property
    def most_at_once(self) -> int:
        limits = (self.args.get(name) for name in ("max_running_requests", "max_queued_requests"))
        return int(min((*filter(None, limits), self.server.settings.max_inflight_requests)))

    def new_prompts(self, count: int, length: int, seed: str) -> list[list[int]]:
        """Of ordinary tokens, in an order that no cache has seen."""
        tokens = [token for text in self.texts for token in text[1:-1]]
        chance = random.Random(seed)
        return [chance.choices(tokens, k=length) for _ in range(count)]

    def tokens_that_fit(self, wanted: int) -> int:
        """After any of the prompts."""
        return int(min(wanted, self.model.max_req_input_len - max(map(len, self.texts))))

    def require_generation(self) -> None:
        if not self.model.is_generation:
            raise DoesNotApplyError("this model makes no tokens")
