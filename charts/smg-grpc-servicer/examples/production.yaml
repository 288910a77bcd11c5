# Three replicas of two GPUs each, for the SMG router, watched by the Prometheus Operator.
# The Secrets and the claim must exist, and every node must be able to mount the claim.
model: Qwen/Qwen3-32B
replicas: 3
gpu:
  count: 2
workers: 2
extraArgs: [--context-length, 32768]
resources:
  requests: {cpu: 8, memory: 96Gi}
  limits: {memory: 96Gi}
cache:
  existingClaim: model-cache
secrets:
  hubToken: {name: model-hub}
  adminApiKey: {name: servicer-keys}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app.kubernetes.io/name: smg-grpc-servicer}
networkPolicy:
  enabled: true
  clients:
    - podSelector:
        matchLabels: {app.kubernetes.io/name: smg}
monitoring:
  labels: {release: kube-prometheus-stack}
  sglangMetrics: true
  podMonitor: {enabled: true}
  alerts: {enabled: true}
  dashboard: {enabled: true}
