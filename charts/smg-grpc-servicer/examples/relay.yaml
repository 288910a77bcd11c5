# Streams that outlive their replica, as on spot machines. Build the Dockerfile's target `relay` too.
model: Qwen/Qwen3-8B
replicas: 3
router:
  enabled: true
  relay:
    enabled: true
# A stream that a drain cuts off moves to another replica, so a rollout need not wait for it.
drain:
  timeoutSeconds: 20
monitoring:
  labels: {release: kube-prometheus-stack}
  podMonitor: {enabled: true}
  alerts: {enabled: true}
