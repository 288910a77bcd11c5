# Required: a name on the model hub (ORG/NAME), or a folder in one of extraVolumes.
model: ""
# A commit, tag or branch on the hub. Without one, a new pod takes whatever is newest by then.
revision: ""
# The name that clients and the router see. Empty means the value of `model`.
servedModelName: ""
# The pods' label smg-grpc-servicer/model. The router takes only servers with its own, and is
# replaced when it changes. Empty means one made from `model`, `revision`, and any
# --tokenizer-path in extraArgs. Set it when the files change under the same names, or to give one
# id to the sides of a pair that differ in those.
modelId: ""

# LoRA adapters that every replica loads at its start, as in [{name: support, path: ORG/NAME}].
# A path is a name on the hub, or a folder in one of extraVolumes. Requests give the name as their
# lora_id, which the router drops, so call the servers directly: see networkPolicy.directClients.
adapters: []
# A private hub or a mirror. Its token is secrets.hubToken.
hub:
  endpoint: ""
  # A key of an existing Secret. Its certificates replace the usual ones, for all of a server's HTTPS.
  caCert: {name: "", key: ca.crt}
# A Helm hook that fetches the model and the adapters into the cache's claim before any pod is
# replaced. Give helm a --timeout that is long enough.
download:
  enabled: false
  resources:
    requests:
      cpu: 1
      memory: 2Gi

# For a parent chart's `condition`.
enabled: true
# Replaces smg-RELEASE in names, and the release's name in the label app.kubernetes.io/instance.
# A parent that has this chart twice must set it in each.
fullnameOverride: ""
# For every object and pod.
commonLabels: {}

# No image is published. Build the Dockerfile, then push it and set `repository`, or load it
# onto the nodes under this name.
image:
  repository: smg-grpc-servicer
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Copies of the model. Not used with autoscaling.
replicas: 1
# Pods in each copy. Above 1 the chart makes a LeaderWorkerSet, whose controller must be installed.
nodes: 1
gpu:
  # For each pod. With 0, the server runs on the CPU.
  count: 1
  resource: nvidia.com/gpu
  # The entry of resourceClaims that gives the GPUs. `resource` then only tells their vendor.
  claim: ""
# 0 means gpu.count times nodes. Set it when extraArgs has --dp-size or --pp-size.
tensorParallelSize: 0
# Processes behind the serving port. A router keeps one connection, and so uses one of them.
workers: 1
# "prefill" or "decode" makes this release one side of a pair.
disaggregationMode: ""
# The other side's release, or its fullnameOverride. It must have this namespace and ports.grpc.
pairedWith: ""

# Flags for `smg-servicer serve`, which takes all of SGLang's.
extraArgs: []
extraEnv: []
extraEnvFrom: []

# "text" or "json", for the servers, the router and the relay.
logFormat: text
# OpenTelemetry spans from the servers and the router.
tracing:
  enabled: false
  # HOST:PORT of a collector's plaintext OTLP/gRPC receiver.
  endpoint: ""
  # How much SGLang adds below each request's span: 0 nothing, 1 its main stages, 2 all stages,
  # and 3 every decode step, which slows the scheduler down.
  level: 1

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
  # The router can overlook, for a minute, a pod that was unready for less than 7 s.
  # successThreshold times periodSeconds is the shortest time for which a pod is unready.
  readiness: {periodSeconds: 2, timeoutSeconds: 1, failureThreshold: 2, successThreshold: 4}
  liveness: {periodSeconds: 10, timeoutSeconds: 1, failureThreshold: 3}

# Restarts of a crashed or hung engine inside the running container. See docs/recovery.md.
recovery:
  # Allowed in an hour; 0 turns them off. "auto" is 3, or 0 with several nodes, where no other
  # value works.
  engineRestarts: auto
  # How long a request is held for a restart. 0 means twice the restart's timeout.
  resumeTimeoutSeconds: 0
  # How long a restart may take. 0 means twice the first start, and at least 120.
  restartTimeoutSeconds: 0
  # Shortens a restart, for the host memory that docs/performance.md gives.
  standby: true
  # A stalled replica hands back requests that have sent nothing, for the router to retry.
  # "auto" is true with several replicas or autoscaling, so going from 1 to 2 replaces the pod.
  releaseOnStall: auto
  # The pod stays ready through a restart, and new requests wait for it. "auto" is true for one
  # replica with neither autoscaling nor a disaggregationMode.
  queueWhileRecovering: auto
  # SGLang's weight cache daemon keeps the weights on the GPUs, so that a restart need not load
  # them. It runs in the server's container. Weight updates are refused beside it.
  weightCache: false

# Tell the router what each prefix cache holds. Without them, cache_aware routing estimates it.
kvEvents:
  enabled: false
  # On loopback. Each further data-parallel rank takes the next port.
  port: 5557

# The termination grace is the sum of these, plus 20 s to end the processes.
drain:
  # New requests are still accepted while the router and the endpoints drop the pod.
  delaySeconds: 10
  # Running requests then get this long. The drain ends with the last of them.
  timeoutSeconds: 600

# No surge: a new pod would wait for GPUs that the old one still holds.
rollout:
  maxSurge: 0
  maxUnavailable: 1
# How long a new pod must stay ready before a rollout goes on. Only with one node.
minReadySeconds: 0
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# The SMG router: an OpenAI-compatible HTTP API in front of the replicas that are ready.
router:
  enabled: false
  image:
    repository: lightseekorg/smg
    tag: 1.13.0
    pullPolicy: IfNotPresent
  # Two, so that a node's drain leaves one.
  replicas: 2
  # How it picks a replica.
  policy: cache_aware
  # A key of an existing Secret, which callers must send as a bearer token.
  apiKey: {name: "", key: router-api-key}
  # Likewise for its admin routes, such as /workers and /flush_cache. Without one, each router
  # makes up a key at its start and tells nobody.
  adminApiKey: {name: "", key: router-admin-api-key}
  ports:
    http: 8000
    metrics: 29000
    health: 29001
  service:
    type: ClusterIP
    port: 80
    annotations: {}
  # A sidecar that moves a stream to another replica when its own is lost. See docs/relay.md.
  # It needs Kubernetes 1.29, and is not for a prefill/decode pair.
  relay:
    enabled: false
    # The Dockerfile's target `relay`. An empty repository means image.repository with "-relay"
    # appended, and an empty tag the servers' tag.
    image:
      repository: ""
      tag: ""
      pullPolicy: IfNotPresent
    # Each process can use one core, and carries the streams of some of the replicas.
    workers: 1
    # For the requests and responses that a move needs. Leave room for it in `resources`.
    maxKeptMib: 1024
    ports:
      # Each replica gets a loopback port from here upwards.
      first: 31000
      metrics: 29002
    # Flags for `smg-servicer relay`.
    extraArgs: []
    resources:
      requests:
        cpu: 1
        memory: 1536Mi
  # Flags for `python3 -m smg.launch_router`.
  extraArgs: []
  # It takes the tokenizer from a server. With HF_ENDPOINT here it asks that hub first, and only
  # then gets secrets.hubToken.
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests:
      cpu: 1
      memory: 1Gi
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  # Empty spreads them over nodes where that is possible.
  topologySpreadConstraints: []
  priorityClassName: ""

# It needs the servers' metrics in Prometheus: see `monitoring`.
autoscaling:
  enabled: false
  # "hpa" needs a custom metrics API, such as prometheus-adapter's. "keda" needs KEDA.
  kind: hpa
  minReplicas: 1
  maxReplicas: 4
  # Targets for the average replica; the one that asks for more replicas wins. 0 leaves one out.
  # Both lie below where the router calls a replica overloaded: 8 and 0.8.
  queuedRequests: 4
  kvUsageRatio: 0.7
  # A new replica takes minutes to serve, and a removed one takes its cache with it.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60
      policies: [{type: Percent, value: 100, periodSeconds: 300}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
  keda:
    # Required for "keda": the URL of your Prometheus.
    serverAddress: ""
    # Further settings of KEDA's Prometheus scaler, such as authModes or customHeaders.
    metadata: {}
    # As in {name: NAME}, for a TriggerAuthentication.
    authenticationRef: {}

# Each names a key of an existing Secret. With an empty name it is not used.
secrets:
  hubToken: {name: "", key: token}
  apiKey: {name: "", key: api-key}
  adminApiKey: {name: "", key: admin-api-key}
  tlsKeyPassword: {name: "", key: password}
# Take admin calls, such as a pause, new weights, an adapter or a profile, from the network without
# secrets.adminApiKey. That includes the metrics and health ports, which only networkPolicy.enabled
# narrows. `kubectl exec` needs neither.
openAdmin: false
# For the serving port only. A renewed Secret is picked up without a restart.
tls:
  # An existing Secret with tls.crt and tls.key.
  secretName: ""
  # Require client certificates signed by the Secret's ca.crt.
  verifyClients: false

# /dev/shm. What it holds counts against the container's memory.
shm:
  # Empty means 4Gi for each GPU.
  size: ""
# /cache: downloaded models and compiled kernels. Set one of the three, or each new pod downloads
# the model again.
cache:
  # A PersistentVolumeClaim of yours.
  existingClaim: ""
  # With a size, the chart makes a claim, and deletes it with the release.
  claim:
    size: ""
    # Empty means the cluster's default.
    storageClassName: ""
    # More than one pod needs ReadWriteMany.
    accessMode: ReadWriteOnce
  # A folder that every node has and the pod's user can write. It fails the restricted level.
  hostPath: ""
extraVolumes: []
extraVolumeMounts: []

# Containers as in a pod's spec. They can mount the volumes cache, shm and tmp.
initContainers: []
sidecars: []
# As in a pod's spec. The server's container gets them all, unless resources.claims picks some.
resourceClaims: []
# Further manifests. One that is given as text is a template.
extraObjects: []

# The GPUs are added to the limits. A request that you leave out follows them, up to your limit:
# - cpu is 1, and 2 for each GPU. A scheduler keeps one core busy, and NCCL another.
# - memory is shm.size and 2Gi, and 4Gi for each GPU's scheduler and standby.
# Add what you let SGLang keep in host memory, as for HiCache.
resources:
  requests: {}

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

# The lists hold NetworkPolicy peers. An empty list admits nobody.
networkPolicy:
  # Close SGLang's own ports, and with a router admit only it to the serving port. The metrics,
  # health and sidecars' ports stay open to all. Policies add up, so turn this off if you have
  # stricter ones.
  baseline: true
  # To the serving port, beside the router: gRPC clients, as for adapters, or a router of your own.
  directClients: []
  # To every port of the servers. The release in pairedWith is admitted already.
  peers: []
  # Further ingress rules for the servers' pods, as for the port of an injected sidecar.
  extraRules: []
  # In place of the baseline, close every port of the servers and the router to all but the above
  # and the next two.
  enabled: false
  # To the router's port with router.enabled, and otherwise to the serving port.
  clients:
    - podSelector: {}
  # To the metrics ports.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # An older name of `baseline`. False in either turns it off.
  protectGroup: true

monitoring:
  # For the PodMonitor and the PrometheusRule, so that your Prometheus selects them.
  labels: {}
  # The `job` label that the PodMonitor sets and the alerts select. Empty means NAMESPACE/NAME.
  job: ""
  # Between scrapes, and between evaluations of the alerts.
  intervalSeconds: 15
  # Add SGLang's own series to /metrics.
  sglangMetrics: false
  # Edges of the latency histograms, in seconds. Empty means the server's own. A change replaces the pods.
  latencyBuckets: []
  # What clients should get, as shares of all requests. The alerts fire when these are at risk.
  objectives:
    # Requests that do not fail.
    availability: 0.995
    # Requests whose first token comes within firstTokenSeconds, which must be one of the edges.
    firstTokenRatio: 0.95
    firstTokenSeconds: 5
    # Fewer bad requests than this raise no alert, however few the others are.
    leastRequests: 5
  podMonitor:
    enabled: false
  # With the recording rules that the dashboard's first row shows.
  alerts:
    enabled: false
    # Where your copy of docs/runbook.md can be read.
    runbookUrl: docs/runbook.md
    # Names of alerts to leave out.
    disabled: []
    # Without a ready replica, or without a router.
    outageSeconds: 120
    stalledSeconds: 30
    warmupSeconds: 300
    shmUsedRatio: 0.9
    errorRatio: 0.05
    # This many within an hour.
    engineRestarts: 2
    # This many within an hour, of those that led to a request's quarantine.
    restartsGivenBack: 6
    # This many within 30 minutes.
    stalls: 3
    # For a replica that is cordoned or paused.
    outOfRotationSeconds: 3600
  # A ConfigMap for Grafana's dashboard sidecar. One shows every release, so enable it once.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
