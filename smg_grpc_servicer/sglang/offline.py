"""The self-test's reference: SGLang's offline Engine on the same flags, in a process of its own.

It answers the calls on its input, and ends with that input. Until `load`, it holds no device.
"""

import contextlib
import functools
import os
import queue
import shutil
import sys
import tempfile
import threading
import time
import traceback
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import psutil

from smg_grpc_servicer.errors import one_line
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.offline import TOP_LOGPROBS, Answer, Call, Reply, Setup
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.sglang import arguments, cpu, versions
from smg_grpc_servicer.sglang.patches.inner_sockets import (
    keep_inner_sockets_local,
    keep_kv_events_local,
)
from smg_grpc_servicer.sglang.patches.unpinned_adapters import leave_adapters_unpinned

# The Engine leaves these behind. Other files that it maps may belong to a shared store.
_ITS_OWN_FILES = ("/dev/shm/sglang_loads_", "/dev/shm/sgl_shm_")


class OfflineEngine:
    runtime_dir: str | None = None

    def start(self, described: object) -> Setup:
        instance = self._instance = msgspec.convert(described, Instance)
        self.runtime_dir = instance.runtime_dir
        os.mkdir(instance.runtime_dir, mode=0o700)
        version = versions.installed_version()
        cpu_flags = cpu.choose_cpu_flags(arguments.given_flags(instance.settings))
        sgl = self._sgl = versions.import_sglang()
        sgl.load_plugins()
        args = self._args = arguments.parse_args(sgl, instance, cpu_flags)
        return Setup(
            {"sglang": version, "torch": metadata.version("torch")},
            _gpu_names(),
            args.nnodes,
            args.disaggregation_mode,
        )

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [self._tokenizer.encode(text) for text in texts]

    def decode(self, sequences: list[list[int]]) -> list[str]:
        return [self._tokenizer.decode(each, skip_special_tokens=True) for each in sequences]

    def used_gpu_mib(self) -> list[int]:
        """From the driver's management library, which makes no context."""
        import torch

        return [torch.cuda.device_memory_used(n) >> 20 for n in range(torch.cuda.device_count())]

    def load(self) -> None:
        sgl, args = self._sgl, self._args
        cpu.share_cores(args)
        cpu.turn_compiling_off(args)
        # For its sockets, which it would leave in the temp directory.
        tempfile.tempdir = self.runtime_dir
        settings = self._instance.settings
        if settings.patches["inner_sockets"]:
            args.resolve_once()
            keep_kv_events_local(sgl, args)
        run = functools.partial(_run_scheduler, settings)
        sgl.Engine.run_scheduler_process_func = staticmethod(run)
        self._engine = sgl.Engine(server_args=args)

    def complete(self, prompts: list[list[int]], count: int, scored: bool) -> list[Answer]:
        scoring = {"return_logprob": True, "top_logprobs_num": TOP_LOGPROBS, "logprob_start_len": 0}
        outputs = self._generate(prompts, count, **scoring if scored else {})
        return [_answer(each, scored) for each in outputs]

    def time(self, prompts: list[list[int]], count: int) -> float:
        began = time.perf_counter()
        self._generate(prompts, count)
        return time.perf_counter() - began

    def _generate(self, prompts: list[list[int]], count: int, **options: object) -> Any:
        greedy = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True}
        outputs = self._engine.generate(
            input_ids=prompts, sampling_params=greedy | {"max_new_tokens": count}, **options
        )
        for meta in (each["meta_info"] for each in outputs):
            if meta["completion_tokens"] != count:
                raise RuntimeError(f"a request ended early: {meta['finish_reason']}")
        return outputs

    @functools.cached_property
    def _tokenizer(self) -> Any:
        args = self._args
        return self._sgl.get_tokenizer(
            args.tokenizer_path or args.model_path,
            tokenizer_mode=args.tokenizer_mode,
            trust_remote_code=args.trust_remote_code,
            revision=args.revision,
        )


def _run_scheduler(settings: Settings, server_args: Any, *rest: Any, **options: Any) -> None:
    """With the only patches that the reference has. They change no arithmetic."""
    sgl = versions.import_sglang()
    args = sgl.resolving_view(server_args)
    if settings.patches["inner_sockets"]:
        keep_inner_sockets_local(args)
    if settings.patches["unpinned_adapters"]:
        leave_adapters_unpinned(args)
    sgl.run_scheduler_process(server_args, *rest, **options)


def _gpu_names() -> list[str]:
    import torch

    return [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]


def _answer(output: dict[str, Any], scored: bool) -> Answer:
    meta = output["meta_info"]
    # Some versions put the prompt's last tokens first.
    answer = Answer(list(output["output_ids"])[-meta["completion_tokens"] :])
    if scored:
        answer.logprobs = [value for value, *_ in meta["output_token_logprobs"]]
        answer.prompt_logprobs = [value for value, *_ in meta["input_token_logprobs"][1:]]
        answer.likeliest = [
            {token: value for value, token, _ in position}
            for position in meta["output_top_logprobs"]
        ]
    return answer


def _read_calls(calls: "queue.SimpleQueue[Call]", engine: OfflineEngine) -> NoReturn:
    """On a thread, so that the end of the input is also seen during a load."""
    with open(sys.stdin.fileno(), "rb", closefd=False) as lines:
        for line in lines:
            calls.put(msgspec.json.decode(line, type=Call))
    _end_everything(engine.runtime_dir)


def _end_everything(runtime_dir: str | None) -> NoReturn:
    me = psutil.Process()
    family, files = me.children(recursive=True), set()
    for process in (me, *family):
        with contextlib.suppress(psutil.Error):
            files |= {m.path for m in process.memory_maps() if m.path.startswith(_ITS_OWN_FILES)}
    for process in family:
        with contextlib.suppress(psutil.Error):
            # That one removes the others' semaphores, and then ends by itself.
            if "resource_tracker" not in " ".join(process.cmdline()):
                process.kill()
    for path in files:
        Path(path).unlink(missing_ok=True)
    if runtime_dir is not None:
        shutil.rmtree(runtime_dir, ignore_errors=True)
    os._exit(0)


def main() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    calls: queue.SimpleQueue[Call] = queue.SimpleQueue()
    engine = OfflineEngine()
    threading.Thread(target=_read_calls, args=(calls, engine), daemon=True).start()
    while True:
        call = calls.get()
        try:
            reply = Reply(getattr(engine, call.method)(*call.arguments))
        except Exception as error:  # noqa: BLE001 - the self-test reports it
            traceback.print_exc()
            reply = Reply(error=one_line(error))
        replies.write(msgspec.json.encode(reply) + b"\n")
        replies.flush()


if __name__ == "__main__":
    main()
