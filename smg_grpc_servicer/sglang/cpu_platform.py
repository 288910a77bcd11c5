"""The platform behind SGLANG_PLATFORM=smg_cpu."""

from typing import Any

from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from torch.profiler import ProfilerActivity

from smg_grpc_servicer.sglang.versions import platform_mixins


class PlainCpuPlatform(*platform_mixins(), CpuSRTPlatform):  # type: ignore[misc]
    # Out-of-tree platforms get SGLang's pure-torch layers. Llama's rotary embedding
    # otherwise imports a kernel from vllm.
    _enum = PlatformEnum.OOT

    def get_default_attention_backend(self) -> str:
        """Gemma 4 refuses any other that it does not know."""
        return "torch_native"

    def get_torch_profiler_activity_str(self) -> str:
        return "CPU"

    def get_torch_profiler_activity(self) -> Any:
        return ProfilerActivity.CPU
