# Required: a name on the model hub (ORG/NAME), or a folder in one of extraVolumes.
model: ""
# The name that clients and the router see. Empty means the value of `model`.
servedModelName: ""

# No image is published. Build the Dockerfile, then push it and set `repository`, or load it
# onto the nodes under this name.
image:
  repository: smg-grpc-servicer
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Copies of the model.
replicas: 1
# Pods in each copy. Above 1 the chart makes a LeaderWorkerSet, whose controller must be installed.
nodes: 1
gpu:
  # For each pod. With 0, the server runs on the CPU.
  count: 1
  resource: nvidia.com/gpu
# 0 means gpu.count times nodes. Set it when extraArgs has --dp-size or --pp-size.
tensorParallelSize: 0
# Processes behind the serving port.
workers: 1
# "prefill" or "decode" makes this release one side of a pair.
disaggregationMode: ""

# Flags for `smg-servicer serve`, which takes all of SGLang's.
extraArgs: []
extraEnv: []
extraEnvFrom: []

# "::" on an IPv6 cluster.
host: 0.0.0.0
ports:
  grpc: 30000
  metrics: 30001
  health: 30002
  # Where followers find their leader. SGLang may also take the ports just above it.
  rendezvous: 20000
  # Where decode servers find a prefill server.
  bootstrap: 8998

health:
  # Time to download, load and warm up, before the kubelet restarts the container.
  startupTimeoutSeconds: 1800
  # No progress for this long fails readiness.
  stallTimeoutSeconds: 10
  # No progress for this long fails liveness.
  hangTimeoutSeconds: 180
probes:
  # Its failureThreshold follows from health.startupTimeoutSeconds.
  startup: {periodSeconds: 5, timeoutSeconds: 1}
  readiness: {periodSeconds: 2, timeoutSeconds: 1, failureThreshold: 2}
  liveness: {periodSeconds: 10, timeoutSeconds: 1, failureThreshold: 3}

# The termination grace is the sum of these, plus 20 s to end the processes.
drain:
  # New requests are still accepted while the router and the endpoints drop the pod.
  delaySeconds: 10
  # Running requests then get this long.
  timeoutSeconds: 60

# No surge: a new pod would wait for GPUs that the old one still holds.
rollout:
  maxSurge: 0
  maxUnavailable: 1
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Each names a key of an existing Secret. With an empty name it is not used.
secrets:
  hubToken: {name: "", key: token}
  apiKey: {name: "", key: api-key}
  adminApiKey: {name: "", key: admin-api-key}
  tlsKeyPassword: {name: "", key: password}
# For the serving port only. A renewed Secret is picked up without a restart.
tls:
  # An existing Secret with tls.crt and tls.key.
  secretName: ""
  # Require client certificates signed by the Secret's ca.crt.
  verifyClients: false

# /dev/shm. What it holds counts against the container's memory.
shm:
  size: 8Gi
# /cache: downloaded models and compiled kernels.
cache:
  # A PersistentVolumeClaim. Without one, each new pod downloads the model again.
  existingClaim: ""
extraVolumes: []
extraVolumeMounts: []

# The GPUs are added to the limits.
resources:
  requests:
    cpu: 2
    memory: 8Gi

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}

podLabels: {}
podAnnotations: {}
nodeSelector: {}
affinity: {}
# A taint named after gpu.resource is tolerated already.
tolerations: []
topologySpreadConstraints: []
priorityClassName: ""
runtimeClassName: ""
schedulerName: ""
serviceAccountName: ""
# Some RDMA fabrics need it. It fails the restricted level, and a NetworkPolicy may not apply.
hostNetwork: false

# Closes every port to all but these NetworkPolicy peers. An empty list admits nobody.
networkPolicy:
  enabled: false
  # To the serving port.
  clients:
    - podSelector: {}
  # To the metrics port.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # To every port: the other side of a prefill/decode pair.
  peers: []

monitoring:
  # For the PodMonitor and the PrometheusRule, so that your Prometheus selects them.
  labels: {}
  # The `job` label that the PodMonitor sets and the alerts select. Empty means NAMESPACE/NAME.
  job: ""
  # Between scrapes, and between evaluations of the alerts.
  intervalSeconds: 15
  # Add SGLang's own series to /metrics.
  sglangMetrics: false
  podMonitor:
    enabled: false
  alerts:
    enabled: false
    # Where your copy of docs/runbook.md can be read.
    runbookUrl: docs/runbook.md
    # Names of alerts to leave out.
    disabled: []
    stalledSeconds: 30
    warmupSeconds: 300
    shmUsedRatio: 0.9
    errorRatio: 0.05
  # A ConfigMap for Grafana's dashboard sidecar. One shows every release, so enable it once.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
