"""The platform behind SGLANG_PLATFORM=smg_cpu."""

from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum


class PlainCpuPlatform(CpuSRTPlatform):  # type: ignore[misc]
    # Out-of-tree platforms get SGLang's pure-torch layers. Llama's rotary embedding
    # otherwise imports a kernel from vllm.
    _enum = PlatformEnum.OOT
