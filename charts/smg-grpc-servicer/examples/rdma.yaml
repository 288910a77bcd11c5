# Add this to multi-node.yaml, prefill.yaml or decode.yaml, with your own fabric's resource.
# RDMA must lock memory. If the nodes' container runtime has LimitMEMLOCK=infinity, only
# `resources` is needed. Otherwise it takes IPC_LOCK, which works only for root, and only in a
# namespace at the pod-security level `privileged`.
model: Qwen/Qwen3-8B
resources:
  limits: {rdma/rdma_shared_device_a: 1}
podSecurityContext:
  runAsNonRoot: false
  runAsUser: 0
securityContext:
  capabilities: {add: [IPC_LOCK]}
