"""An SGLang plug-in for Kimi. Of its two ways to attend, `torch_native` can run only the latent."""


def install():
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    handlers.AttentionBackendRegistry.register(
        "torch_native", lambda attention, batch: handlers.AttnForwardMethod.MLA
    )
