# Three replicas of two GPUs each behind two routers, watched by the Prometheus Operator.
# The Secrets and the claim must exist, and every node must be able to mount the claim.
model: Qwen/Qwen3-32B
replicas: 3
gpu:
  count: 2
extraArgs: [--context-length, 32768]
kvEvents:
  enabled: true
# The limit also covers /dev/shm and the standby processes.
resources:
  requests: {cpu: 8, memory: 96Gi}
  limits: {memory: 96Gi}
cache:
  existingClaim: model-cache
# Pass --timeout to helm, long enough for the download.
download:
  enabled: true
logFormat: json
minReadySeconds: 30
# No adminApiKey: the router cannot send one, so its /flush_cache would fail. The price is that
# admin commands work only through `kubectl exec`.
secrets:
  hubToken: {name: model-hub}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app.kubernetes.io/name: smg-grpc-servicer}
router:
  enabled: true
  apiKey: {name: router-keys}
  # For /workers and /flush_cache, the Secret would need a second key:
  # adminApiKey: {name: router-keys}
# Only the routers reach the servers, and only this namespace reaches the routers.
networkPolicy:
  enabled: true
monitoring:
  labels: {release: kube-prometheus-stack}
  sglangMetrics: true
  podMonitor: {enabled: true}
  alerts: {enabled: true}
  dashboard: {enabled: true}
