"""The process that has SGLang's offline Engine and the model's tokenizer."""

import asyncio
import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import TypeVar

import msgspec

from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.offline import Answer, Call, Reply, Setup
from smg_grpc_servicer.selftest.findings import CheckError
from smg_grpc_servicer.selftest.processes import family_of, send_signal, survivors

T = TypeVar("T")

_LONGEST_REPLY = 256 << 20


class Offline:
    def __init__(self, log: Path) -> None:
        self._log = log
        self._process: asyncio.subprocess.Process | None = None
        self._owes_a_reply = False

    async def start(self, instance: Instance) -> Setup:
        with self._log.open("w") as log:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "smg_grpc_servicer.sglang.offline"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                limit=_LONGEST_REPLY,
                start_new_session=True,
            )
        return await self._call(Setup, "start", instance)

    async def encode(self, texts: list[str]) -> list[list[int]]:
        return await self._call(list[list[int]], "encode", texts)

    async def decode(self, sequences: list[list[int]]) -> list[str]:
        return await self._call(list[str], "decode", sequences)

    async def used_gpu_mib(self) -> list[int]:
        return await self._call(list[int], "used_gpu_mib")

    async def load(self) -> None:
        await self._call(object, "load")

    async def complete(
        self, prompts: list[list[int]], count: int, *, scored: bool = False
    ) -> list[Answer]:
        return await self._call(list[Answer], "complete", prompts, count, scored)

    async def time(self, prompts: list[list[int]], count: int) -> float:
        return await self._call(float, "time", prompts, count)

    async def close(self) -> None:
        if (process := self._process) is None:
            return
        assert process.stdin is not None
        family = family_of(process.pid) if process.returncode is None else []
        process.stdin.close()
        send_signal(await survivors(family, 10), signal.SIGKILL)
        # If it has died by itself, its group may still have schedulers.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await survivors(family)
        await process.wait()

    async def _call(self, kind: type[T], method: str, *arguments: object) -> T:
        process = self._process
        assert process is not None
        assert process.stdin is not None
        assert process.stdout is not None
        if self._owes_a_reply:
            raise CheckError(f"the offline Engine never answered an earlier call: see {self._log}")
        self._owes_a_reply = True
        process.stdin.write(msgspec.json.encode(Call(method, list(arguments))) + b"\n")
        line = await process.stdout.readline()
        self._owes_a_reply = False
        if not line:
            raise CheckError(f"the offline Engine's process has ended: see {self._log}")
        reply = msgspec.json.decode(line, type=Reply)
        if reply.error:
            raise CheckError(reply.error if method == "start" else f"offline Engine: {reply.error}")
        try:
            return msgspec.convert(reply.result, kind, str_keys=True)
        except msgspec.ValidationError:
            # JSON has null for NaN.
            raise CheckError("the offline Engine's own logprobs are not finite") from None
