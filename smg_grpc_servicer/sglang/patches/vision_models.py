"""Mends what SGLang computes otherwise than a vision model was trained."""

from typing import Any

from smg_grpc_servicer.sglang.patches.image_attention import attend_within_images
from smg_grpc_servicer.sglang.patches.patching import replace, require, wrap
from smg_grpc_servicer.sglang.patches.whole_images import keep_images_whole
from smg_grpc_servicer.sglang.patches.window_cache import read_windows_from_their_pool
from smg_grpc_servicer.sglang.seam import Sglang
from smg_grpc_servicer.sglang.versions import import_image_attention, installed_version
from smg_grpc_servicer.sglang.vision_families import layers_that_attend_both_ways


def mend_vision_model(sgl: Sglang, server_args: Any, is_on: dict[str, bool]) -> None:
    """Raises FatalError if SGLang lacks something that is patched."""
    # One may register the model's configuration.
    sgl.load_plugins()
    config = sgl.ModelConfig.from_server_args(server_args)
    args, model_type = sgl.resolving_view(server_args), config.hf_config.model_type
    backends = (
        args.attention_backend,
        args.prefill_attention_backend,
        args.decode_attention_backend,
    )
    if (
        is_on["window_cache"]
        and "torch_native" in backends
        and not installed_version().startswith("0.")
        and config.is_hybrid_swa
    ):
        read_windows_from_their_pool()
    if is_on["vision_models"] and model_type == "llama4" and args.device == "cpu":
        _keep_llama4s_rotation()
    if not config.is_multimodal:
        return
    if is_on["vision_models"] and model_type == "gemma3":
        _use_the_towers_activation()
    if (layers := layers_that_attend_both_ways(config.hf_config)) and (
        names := import_image_attention()
    ):
        if is_on["whole_images"]:
            keep_images_whole(names)
        if is_on["image_attention"]:
            attend_within_images(names, layers)


def _use_the_towers_activation() -> None:
    """SGLang gives SigLIP the activation of CLIP, whatever the configuration says."""
    from sglang.srt.models import siglip
    from transformers.activations import ACT2FN

    @wrap(require(siglip, "SiglipMLP"), "__init__")
    def as_configured(build: Any, mlp: Any, config: Any, *args: Any, **options: Any) -> None:
        build(mlp, config, *args, **options)
        replace(mlp, "act", ACT2FN[config.hidden_act])


def _keep_llama4s_rotation() -> None:
    """But for an NPU, it drops the rotated queries and keys: a GPU's kernel works in place."""
    from sglang.srt.models import llama4

    replace(llama4, "_is_npu", True)
