"""Settings that a model or a topology needs here, and that SGLang does not choose by itself."""

import logging
from typing import Any

from smg_grpc_servicer.sglang import versions
from smg_grpc_servicer.sglang.embedding_model import declared_modules
from smg_grpc_servicer.sglang.seam import Sglang

logger = logging.getLogger(__name__)


def add_needed_flags(sgl: Sglang, server_args: Any) -> None:
    """Call this after the arguments are resolved, and before they are published."""
    args = sgl.resolving_view(server_args)
    needed: dict[str, object] = {}
    config = sgl.ModelConfig.from_server_args(server_args)
    modules = declared_modules(config)
    if _is_encoder(config) or (modules and modules.recipe.needs_every_token):
        logger.info("this model reads each input whole: no prefix cache, and no chunked prefill")
        needed |= {"disable_radix_cache": True, "chunked_prefill_size": -1}
    if config.hf_config.model_type == "modernbert":
        # Its local layers use no cache, and SGLang refuses the second pool that it plans for them.
        needed["disable_hybrid_swa_memory"] = True
    # The router pins a rank and draws the room at random. SGLang's default for a prefill server
    # takes the rank from the room, and fails a request that arrives on another.
    is_prefill = args.disaggregation_mode == "prefill"
    if is_prefill and server_args.load_balance_method == "auto" and versions.has_dp_ranks(args):
        needed["load_balance_method"] = "round_robin"
    if needed:
        sgl.declare_resolution(server_args, __name__, **needed)


def _is_encoder(config: Any) -> bool:
    if config.is_generation:
        return False
    # SGLang's own description calls no classifier bidirectional.
    return bool(
        config.embedding_model_spec.bidirectional_attention
        or any("bert" in name.lower() for name in config.hf_config.architectures)
        or any("Bidirectional" in name for name in config.hf_config.architectures)
        or getattr(config.hf_text_config, "is_causal", True) is False
    )
