"""Asks the server under test, as the router would."""

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from smg_grpc_servicer.ipc.offline import TOP_LOGPROBS, Answer
from smg_grpc_servicer.selftest.findings import CheckError


class Client:
    def __init__(self, channel: grpc.aio.Channel, metadata: tuple[tuple[str, str], ...]) -> None:
        self._stub = SglangSchedulerStub(channel)
        self._metadata = metadata
        self._ids = (f"selftest-{number}" for number in itertools.count())

    async def model_info(self) -> pb.GetModelInfoResponse:
        info: pb.GetModelInfoResponse = await self._stub.GetModelInfo(
            pb.GetModelInfoRequest(), metadata=self._metadata
        )
        return info

    async def server_args(self) -> dict[str, Any]:
        """Those that any client may see, so without keys."""
        info = await self._stub.GetServerInfo(pb.GetServerInfoRequest(), metadata=self._metadata)
        return MessageToDict(info.server_args)

    async def embed(self, prompt: list[int]) -> None:
        request = pb.EmbedRequest(request_id=next(self._ids), tokenized={"input_ids": prompt})
        await self._stub.Embed(request, metadata=self._metadata)

    async def complete(
        self, prompts: list[list[int]], count: int, *, scored: bool = False
    ) -> list[Answer]:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self.stream(each, count, scored=scored)) for each in prompts]
        return [task.result() for task in tasks]

    async def time(self, prompts: list[list[int]], count: int) -> float:
        began = time.perf_counter()
        await self.complete(prompts, count)
        return time.perf_counter() - began

    async def stream(
        self,
        prompt: list[int],
        count: int,
        *,
        scored: bool = False,
        constraint: dict[str, str] | None = None,
        at_first_token: Callable[[], object] | None = None,
    ) -> Answer:
        """Exactly `count` tokens, or at most that many under a constraint."""
        sampling = {"max_new_tokens": count, "ignore_eos": not constraint, "repetition_penalty": 1}
        request = pb.GenerateRequest(
            request_id=next(self._ids),
            tokenized={"input_ids": prompt},
            sampling_params=sampling | (constraint or {}),
            return_logprob=scored,
            top_logprobs_num=TOP_LOGPROBS if scored else 0,
            logprob_start_len=0 if scored else -1,
            stream=True,
        )
        streamed: list[int] = []
        last = pb.GenerateResponse()
        async for last in self._stub.Generate(request, metadata=self._metadata):
            if at_first_token and not streamed:
                at_first_token()
            streamed += last.chunk.token_ids
        if streamed != list(last.complete.output_ids):
            raise CheckError("a stream's chunks do not add up to its whole answer")
        if not constraint and len(streamed) != count:
            raise CheckError(f"a stream ended after {len(streamed)} of its {count} tokens")
        return _scored(last.complete) if scored else Answer(streamed)


def _scored(complete: pb.GenerateComplete) -> Answer:
    output = complete.output_logprobs
    return Answer(
        list(complete.output_ids),
        list(output.token_logprobs),
        [dict(zip(top.token_ids, top.values, strict=True)) for top in output.top_logprobs],
        [each.value for each in complete.input_logprobs.token_logprobs[1:]],
    )
