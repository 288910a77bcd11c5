# Two to eight replicas, scaled by KEDA from what the Prometheus Operator scrapes.
# With prometheus-adapter in place of KEDA, set `kind: hpa`.
model: Qwen/Qwen3-8B
router:
  enabled: true
autoscaling:
  enabled: true
  kind: keda
  minReplicas: 2
  maxReplicas: 8
  keda:
    serverAddress: http://prometheus-operated.monitoring.svc:9090
# So that a new replica does not wait for a download.
cache:
  claim: {size: 100Gi, accessMode: ReadWriteMany}
monitoring:
  labels: {release: kube-prometheus-stack}
  podMonitor: {enabled: true}
