# Install this as the release "prefill", and decode.yaml as "decode", in one namespace.
# Add rdma.yaml, and --disaggregation-ib-device if SGLang cannot find it.
model: Qwen/Qwen3-8B
disaggregationMode: prefill
pairedWith: decode
extraArgs: [--disaggregation-transfer-backend, mooncake]
networkPolicy:
  enabled: true
  # Only the other side's router calls it.
  clients: []
