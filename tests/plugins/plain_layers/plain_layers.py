"""An SGLang plug-in that runs the language models of some vision families under `torch_native`."""


def install():
    from sglang.srt.configs import hybrid_arch, model_config
    from sglang.srt.models import qwen3_5
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    # Of Kimi's two ways to attend, that backend can run only the latent one.
    handlers.AttentionBackendRegistry.register(
        "torch_native", lambda attention, batch: handlers.AttnForwardMethod.MLA
    )
    # Our Qwen3.5 has no linear layers, and our MiniMax no sparse ones. Their caches need a GPU.
    hybrid_arch.hybrid_gdn_config.__code__ = (lambda config: None).__code__
    model_config.is_minimax_sparse.__code__ = (lambda config: False).__code__
    qwen3_5.fused_sigmoid_mul = lambda x, gate, inplace: x * gate.reshape(x.shape).sigmoid()
