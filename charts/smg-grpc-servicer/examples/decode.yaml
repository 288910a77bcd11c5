# Install this as the release "decode", and prefill.yaml as "prefill", in one namespace.
# Add rdma.yaml, and --disaggregation-ib-device if SGLang cannot find it.
model: Qwen/Qwen3-8B
disaggregationMode: decode
pairedWith: prefill
extraArgs: [--disaggregation-transfer-backend, mooncake]
# One router serves the pair.
router:
  enabled: true
networkPolicy:
  enabled: true
