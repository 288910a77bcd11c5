# Install this as the release "decode", and prefill.yaml as "prefill", in one namespace.
# Add your fabric's RDMA resource, and --disaggregation-ib-device if SGLang cannot find it.
model: Qwen/Qwen3-8B
disaggregationMode: decode
extraArgs: [--disaggregation-transfer-backend, mooncake]
networkPolicy:
  enabled: true
  peers:
    - podSelector:
        matchLabels:
          app.kubernetes.io/name: smg-grpc-servicer
          app.kubernetes.io/instance: prefill
