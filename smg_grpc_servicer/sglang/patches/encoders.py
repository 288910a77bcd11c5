"""Mends the embedding models whose tokens' states in SGLang are not those of `transformers`."""

import importlib
from typing import Any

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.sglang import versions
from smg_grpc_servicer.sglang.patches.patching import require, wrap
from smg_grpc_servicer.sglang.seam import Sglang

# These follow the mark that SGLang gives EmbeddingGemma's layers. Most others attend causally.
_FLASH_ATTENTION = ("fa3", "fa4", "intel_xpu")


def mend_before_loading(sgl: Sglang, config: Any) -> None:
    home = sgl.get_model_architecture(config)[0].__module__
    if home.endswith(".modernbert"):
        if sgl.get_parallel().tp_size > 1:
            raise FatalError(
                "SGLang splits ModernBERT's MLP wrongly under --tp-size: use --dp-size"
            )
        _mend_modernbert(importlib.import_module(home), config)
    elif home.endswith(".transformers") and "roberta" in config.hf_config.model_type:
        raise FatalError(
            "SGLang's Transformers backend gives RoBERTa's tokens the wrong positions: serve it "
            'with --json-model-override-args \'{"architectures": ["XLMRobertaModel"], '
            '"position_embedding_type": "absolute"}\''
        )


def _mend_modernbert(home: Any, config: Any) -> None:
    # Newer checkpoints have only `layer_types`, and SGLang then takes every layer for global.
    is_global = [kind == "full_attention" for kind in config.hf_config.layer_types]
    interval = [*is_global, True].index(True, 1)
    if is_global != [number % interval == 0 for number in range(len(is_global))]:
        raise FatalError("SGLang needs ModernBERT's layer_types to be global at even intervals")
    config.hf_config.global_attn_every_n_layers = interval

    # SGLang knows only the names of a masked language model, and skips the others in silence.
    @wrap(require(home, "ModernBertModel"), "load_weights")
    def under_either_name(load: Any, model: Any, weights: Any) -> Any:
        return load(
            model, ((f"model.{name.removeprefix('model.')}", each) for name, each in weights)
        )

    # In a local layer, SGLang gives all tokens past the window's length one position.
    @wrap(home, "get_rope")
    def for_every_position(get_rope: Any, **options: Any) -> Any:
        every = {"max_position": config.hf_config.max_position_embeddings, "dtype": config.dtype}
        return get_rope(**options | every)


def attend_both_ways(sgl: Sglang, model: Any, config: Any, backend: str, longest: int) -> None:
    """`transformers` lets any decoder's configuration ask for that, and SGLang few."""
    is_gemma = config.is_embedding_gemma
    if is_gemma and backend in _FLASH_ATTENTION:
        return
    if not is_gemma and getattr(config.hf_text_config, "is_causal", True) is not False:
        return
    has_windows = is_gemma and backend == "triton" and versions.triton_has_two_sided_windows()
    for layer in model.modules():
        if not isinstance(layer, sgl.RadixAttention) or layer.is_cross_attention:
            continue
        if layer.attn_type == sgl.AttentionType.ENCODER_ONLY:
            continue
        if 0 < layer.sliding_window_size < longest - 1 and not has_windows:
            raise FatalError(
                f"this model has a sliding window to both sides, which {backend} attention lacks: "
                f"use {'--attention-backend fa3, or ' if is_gemma else ''}"
                f"--context-length {layer.sliding_window_size + 1}"
            )
        layer.attn_type = sgl.AttentionType.ENCODER_ONLY
