# Values as people wrote them for chart 1.0.0: its examples, and flags that now have values.

cpu:
  model: distilbert/distilgpt2
  gpu:
    count: 0
  shm:
    size: 1Gi
  resources:
    requests: {cpu: 2, memory: 4Gi}

production:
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

prefill:
  model: Qwen/Qwen3-8B
  disaggregationMode: prefill
  extraArgs: [--disaggregation-transfer-backend, mooncake]
  networkPolicy:
    enabled: true
    peers:
      - podSelector:
          matchLabels:
            app.kubernetes.io/name: smg-grpc-servicer
            app.kubernetes.io/instance: decode

decode:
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

flags:
  extraArgs: [--enable-metrics, --kv-events-config, '{"publisher": "zmq"}']
  probes:
    readiness: {periodSeconds: 1, timeoutSeconds: 1, failureThreshold: 1}

unguarded-pair:
  nodes: 2
  disaggregationMode: prefill
