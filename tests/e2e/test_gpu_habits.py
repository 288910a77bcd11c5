"""Streams and contexts, with stand-ins for the driver's part."""

import sys
import threading
from types import SimpleNamespace

import torch

from smg_grpc_servicer.sglang.patches.device_memory import read_sizes_without_a_context
from smg_grpc_servicer.sglang.patches.slow_masks import bound_mask_time
from smg_grpc_servicer.sglang.versions import import_sglang


def test_a_mask_on_the_device_is_filled_on_the_schedulers_stream(monkeypatch):
    of_a_thread, filled_on = threading.local(), []

    def current_stream(device=None):
        return getattr(of_a_thread, "stream", "default")

    class Grammar:
        @staticmethod
        def fill_vocab_mask_batched(entries, masks):
            assert threading.current_thread() is not threading.main_thread()
            filled_on.append(current_stream())

    monkeypatch.setattr(torch.accelerator, "current_stream", current_stream)
    monkeypatch.setattr(
        torch.accelerator, "set_stream", lambda stream: setattr(of_a_thread, "stream", stream)
    )
    bound_mask_time(SimpleNamespace(BaseGrammarObject=Grammar), speculates=False)
    for stream in ("forward", "another"):
        of_a_thread.stream = stream
        entries = [SimpleNamespace(grammar=Grammar())]
        Grammar.fill_vocab_mask_batched(entries, torch.empty(1, 8, device="meta"))
    assert filled_on == ["forward", "another"]


def test_under_mig_the_gpus_size_is_read_without_a_context(monkeypatch, tmp_path):
    sgl, sizes, contexts = import_sglang(), [20 << 30, 10 << 30], []
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '[Insufficient Permissions]'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    driver = {
        "is_available": lambda: True,
        "device_count": lambda: len(sizes),
        "mem_get_info": lambda gpu: contexts.append(gpu) or (0, sizes[gpu]),
        "get_device_properties": lambda gpu: SimpleNamespace(total_memory=sizes[gpu]),
    }
    for name, function in driver.items():
        monkeypatch.setattr(torch.cuda, name, function)
    assert (sgl.get_nvgpu_memory_capacity(), contexts) == (10240, [0, 1])

    home = sys.modules[sgl.get_nvgpu_memory_capacity.__module__]
    # So that the patch is taken back.
    monkeypatch.setattr(home, "_cuda_mem_fallback", home._cuda_mem_fallback)
    read_sizes_without_a_context(sgl)
    contexts.clear()
    assert (sgl.get_nvgpu_memory_capacity(), contexts) == (10240, [])
