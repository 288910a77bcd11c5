"""Puts the modules that an embedding model declares in the place of SGLang's pooler.

SGLang fixes the pooling by architecture: the first token for BERT, the last for a decoder, and
always normalized. Its CUDA graphs end before the pooler, so ours runs outside them too.
"""

import importlib
from pathlib import Path
from typing import Any

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.sglang.embedding_model import declared_modules, longest_input, read_alike
from smg_grpc_servicer.sglang.embedding_modules import Modules
from smg_grpc_servicer.sglang.patches.encoders import attend_both_ways, mend_before_loading
from smg_grpc_servicer.sglang.patches.patching import replace, require, wrap
from smg_grpc_servicer.sglang.pooling import Head
from smg_grpc_servicer.sglang.seam import Sglang

# Of its context, a scheduler keeps up to this many tokens from every input, though none is made.
_KEPT_FOR_OUTPUT = 7


class _DeclaredPooler:
    """No torch module, so that SGLang's loaders take its weights for none of the model's."""

    def __init__(self, sgl: Sglang, modules: Modules, device: Any, normalizes: bool) -> None:
        self._sgl = sgl
        self._device = device
        self._normalizes = normalizes
        self.modules = modules
        self.head = self.load(modules)

    def load(self, modules: Modules) -> Head:
        return Head(modules, self._device, normalizes=self._normalizes)

    def __call__(self, hidden_states: Any, forward_batch: Any) -> Any:
        token_count = sum(forward_batch.extend_seq_lens_cpu)
        vectors = self.head(hidden_states, forward_batch.extend_seq_lens, token_count)
        return self._sgl.EmbeddingPoolerOutput(embeddings=vectors)


def follow_declared_modules(sgl: Sglang, args: Any, *, mends_encoders: bool) -> None:
    normalizes = not getattr(args, "disable_normalize_embedding", False)

    @wrap(sgl.ModelRunner, "load_model")
    def load_with_modules(load: Any, runner: Any) -> None:
        config = runner.model_config
        # The request manager has fetched them.
        modules = None if runner.is_draft_worker else declared_modules(config, downloads=False)
        if modules is None:
            load(runner)
            return
        if config.is_embedding_gemma:
            _leave_gemma_to_its_pooler()
        if mends_encoders:
            mend_before_loading(sgl, config)
        load(runner)
        longest = longest_input(modules, config, args)
        config.context_len = max(config.context_len, longest + _KEPT_FOR_OUTPUT)
        backend = args.prefill_attention_backend or args.attention_backend
        if mends_encoders:
            attend_both_ways(sgl, runner.model, config, backend, longest)
        if sgl.get_parallel().pp_rank == args.pp_size - 1:
            pooler = getattr(runner.model, "pooler", None)
            if not isinstance(pooler, sgl.Pooler):
                name = type(runner.model).__name__
                raise FatalError(f"cannot follow modules.json: SGLang's {name} has no plain pooler")
            replace(pooler, "forward", _DeclaredPooler(sgl, modules, runner.device, normalizes))

    @wrap(sgl.WeightUpdater, "update_weights_from_disk")
    def update_with_modules(
        update: Any, updater: Any, model_path: str, *rest: Any, **options: Any
    ) -> Any:
        pooler = getattr(getattr(updater.get_model(), "pooler", None), "forward", None)
        if not isinstance(pooler, _DeclaredPooler):
            return update(updater, model_path, *rest, **options)
        try:
            modules = read_alike(Path(model_path), pooler.modules, updater.model_config)
            head = pooler.load(modules) if modules else pooler.head
        except ValueError as error:
            # SGLang's words for a failure that has changed nothing.
            return False, f"Failed to get the model's modules: {error}"
        success, message = update(updater, model_path, *rest, **options)
        if success:
            pooler.head = head
        return success, message


def _leave_gemma_to_its_pooler() -> None:
    """This class applies some dense layers by itself, skips others, and always normalizes."""
    gemma = require(
        importlib.import_module("sglang.srt.models.gemma3_causal"), "EmbeddingGemmaModel"
    )
    replace(gemma, "_build_sentence_transformer_projector", staticmethod(lambda config: None))

    @wrap(gemma, "forward")
    def pool_only(
        _: Any,
        model: Any,
        input_ids: Any,
        positions: Any,
        forward_batch: Any,
        input_embeds: Any = None,
        get_embedding: bool = True,
        **options: Any,
    ) -> Any:
        import torch

        with torch.no_grad():
            states = model.model(input_ids, positions, forward_batch, input_embeds, **options)
            return model.pooler(states, forward_batch)
