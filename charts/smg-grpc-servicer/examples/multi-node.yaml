# One copy of the model over two machines: tensor parallelism of 16.
# It needs the LeaderWorkerSet controller. Add rdma.yaml, and your fabric's NCCL variables.
model: deepseek-ai/DeepSeek-V3
nodes: 2
gpu:
  count: 8
health:
  startupTimeoutSeconds: 3600
resources:
  requests: {cpu: 32, memory: 512Gi}
cache:
  existingClaim: model-cache
networkPolicy:
  enabled: true
