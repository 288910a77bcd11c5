{{- /* Renders nothing. It refuses what values.schema.json cannot express, or cannot explain. */ -}}
{{- $v := .Values -}}

{{- if not $v.enabled -}}
{{- fail "enabled is false, which only a parent chart acts on: name it in the dependency's condition" -}}
{{- end -}}

{{- if not $v.model -}}
{{- fail "model is required: pass --set model=ORG/NAME, or a folder in one of extraVolumes" -}}
{{- end -}}

{{- if le (int $v.health.hangTimeoutSeconds) (int $v.health.stallTimeoutSeconds) -}}
{{- fail "health.hangTimeoutSeconds must be longer than health.stallTimeoutSeconds" -}}
{{- end -}}

{{- include "smg.checkPorts" (dict "value" "ports" "ports" $v.ports) -}}
{{- range $name, $port := $v.ports -}}
{{- if and $v.kvEvents.enabled (eq (int $port) (int $v.kvEvents.port)) -}}
{{- fail (printf "kvEvents.port and ports.%s must differ, but both are %v" $name $port) -}}
{{- end -}}
{{- end -}}

{{- if gt (int $v.nodes) 1 -}}
{{- if gt (int $v.recovery.engineRestarts) 0 -}}
{{- fail "recovery.engineRestarts must be 0 or auto when nodes is above 1: an engine on several nodes cannot restart in place" -}}
{{- end -}}
{{- if $v.recovery.weightCache -}}
{{- fail "recovery.weightCache must be false when nodes is above 1: an engine on several nodes cannot restart in place" -}}
{{- end -}}
{{- if $v.minReadySeconds -}}
{{- fail "minReadySeconds must be 0 when nodes is above 1: a LeaderWorkerSet has no such field" -}}
{{- end -}}
{{- end -}}

{{- if eq (toString $v.recovery.queueWhileRecovering) "true" -}}
{{- if or $v.disaggregationMode (gt (int $v.nodes) 1) (eq (toString $v.recovery.engineRestarts) "0") -}}
{{- fail "recovery.queueWhileRecovering needs restarts in place, and no disaggregationMode" -}}
{{- end -}}
{{- end -}}

{{- if not (or (trimSuffix "%" (toString $v.rollout.maxSurge) | int) (trimSuffix "%" (toString $v.rollout.maxUnavailable) | int)) -}}
{{- fail "rollout.maxSurge and rollout.maxUnavailable cannot both be 0" -}}
{{- end -}}

{{- if and (not $v.tls.secretName) (or $v.tls.verifyClients $v.secrets.tlsKeyPassword.name) -}}
{{- fail "tls.verifyClients and secrets.tlsKeyPassword need tls.secretName" -}}
{{- end -}}

{{- if and $v.pairedWith (not $v.disaggregationMode) -}}
{{- fail "pairedWith needs disaggregationMode" -}}
{{- end -}}
{{- if eq $v.pairedWith (include "smg.instance" .) -}}
{{- fail (printf "pairedWith must name the pair's other release, but %s is this one" $v.pairedWith) -}}
{{- end -}}
{{- if and $v.networkPolicy.enabled $v.disaggregationMode (not (or $v.pairedWith $v.networkPolicy.peers)) -}}
{{- fail "pairedWith or networkPolicy.peers must select the other side of the prefill/decode pair, or no KV cache can be transferred" -}}
{{- end -}}

{{- if and $v.revision (hasPrefix "/" $v.model) -}}
{{- fail "revision needs a model on the hub, and this one is a folder" -}}
{{- end -}}

{{- $adapters := list -}}
{{- range $v.adapters -}}
{{- if has .name $adapters -}}
{{- fail (printf "adapters has the name %s twice" .name) -}}
{{- end -}}
{{- $adapters = append $adapters .name -}}
{{- end -}}

{{- if and $v.tracing.enabled (not $v.tracing.endpoint) -}}
{{- fail "tracing.endpoint is required: the HOST:PORT of an OTLP collector's gRPC receiver" -}}
{{- end -}}

{{- $edges := $v.monitoring.latencyBuckets | default (list 0.001 0.0025 0.005 0.01 0.02 0.04 0.08 0.15 0.25 0.3 0.5 0.6 1 2 2.5 5 10 20 30 40 60 80 160 320) -}}
{{- $edges = toJson $edges | trimAll "[]" | splitList "," -}}
{{- if not (has (toJson $v.monitoring.objectives.firstTokenSeconds) $edges) -}}
{{- fail (printf "monitoring.objectives.firstTokenSeconds must be an edge of the histogram: one of %s. monitoring.latencyBuckets sets them" (join ", " $edges)) -}}
{{- end -}}

{{- $containers := list "servicer" -}}
{{- range concat $v.initContainers $v.sidecars -}}
{{- if has .name $containers -}}
{{- fail (printf "initContainers or sidecars has %s, which is another container's name" .name) -}}
{{- end -}}
{{- $containers = append $containers .name -}}
{{- end -}}

{{- with $v.gpu.claim -}}
{{- $given := list -}}
{{- range ternary $v.resources.claims $v.resourceClaims (hasKey $v.resources "claims") -}}
{{- $given = append $given .name -}}
{{- end -}}
{{- if not (has . $given) -}}
{{- fail (printf "gpu.claim is %s, which must be in resourceClaims, and in resources.claims if that is set" .) -}}
{{- end -}}
{{- if not $v.gpu.count -}}
{{- fail "gpu.claim needs gpu.count, the number of GPUs that the claim gives" -}}
{{- end -}}
{{- end -}}

{{- with $v.autoscaling -}}
{{- if .enabled -}}
{{- if gt (int .minReplicas) (int .maxReplicas) -}}
{{- fail "autoscaling.minReplicas cannot be above autoscaling.maxReplicas" -}}
{{- end -}}
{{- if not (or .queuedRequests .kvUsageRatio) -}}
{{- fail "autoscaling.queuedRequests and autoscaling.kvUsageRatio cannot both be 0" -}}
{{- end -}}
{{- if and (eq .kind "keda") (not .keda.serverAddress) -}}
{{- fail "autoscaling.keda.serverAddress is required: the URL of the Prometheus that scrapes the servers" -}}
{{- end -}}
{{- with pick .keda.metadata "serverAddress" "query" "threshold" | keys | sortAlpha -}}
{{- fail (printf "autoscaling.keda.metadata cannot set %s: the chart does" (join ", " .)) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- range $kind := list "limits" "requests" -}}
{{- if hasKey (get $v.resources $kind | default dict) $v.gpu.resource -}}
{{- fail (printf "resources.%s has %s: set gpu.count instead" $kind $v.gpu.resource) -}}
{{- end -}}
{{- end -}}

{{- range $value, $labels := dict "podLabels" $v.podLabels "commonLabels" $v.commonLabels "router.podLabels" $v.router.podLabels -}}
{{- range $label := list "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/component" (include "smg.modelLabel" $) -}}
{{- if hasKey $labels $label -}}
{{- fail (printf "%s cannot set %s: the chart's selectors use it" $value $label) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- /* The probes, ports, grace and secrets would no longer match what the server does. */ -}}
{{- $owned := dict
  "--model" "model" "--model-path" "model" "--host" "host" "--port" "ports.grpc"
  "--metrics-port" "ports.metrics" "--smg-http-sidecar-port" "ports.metrics"
  "--health-port" "ports.health" "--workers" "workers" "--tokenizer-worker-num" "workers"
  "--stall-timeout" "health.stallTimeoutSeconds" "--hang-timeout" "health.hangTimeoutSeconds"
  "--drain-delay" "drain.delaySeconds" "--drain-timeout" "drain.timeoutSeconds"
  "--tp" "tensorParallelSize" "--tp-size" "tensorParallelSize"
  "--tensor-parallel-size" "tensorParallelSize"
  "--nnodes" "nodes" "--node-rank" "nodes" "--dist-init-addr" "ports.rendezvous"
  "--disaggregation-mode" "disaggregationMode" "--disaggregation-bootstrap-port" "ports.bootstrap"
  "--api-key" "secrets.apiKey" "--admin-api-key" "secrets.adminApiKey"
  "--ssl-keyfile-password" "secrets.tlsKeyPassword" -}}
{{- $settings := dict
  "--engine-restarts" "recovery.engineRestarts" "--resume-timeout" "recovery.resumeTimeoutSeconds"
  "--restart-timeout" "recovery.restartTimeoutSeconds" "--standby" "recovery.standby"
  "--queue-while-recovering" "recovery.queueWhileRecovering"
  "--release-on-stall" "recovery.releaseOnStall" "--open-admin" "openAdmin"
  "--latency-buckets" "monitoring.latencyBuckets" -}}
{{- include "smg.checkFlags" (dict "value" "extraArgs" "args" $v.extraArgs "owned" (merge $owned $settings)) -}}
{{- range $flag, $value := $settings -}}
{{- $variable := trimPrefix "--" $flag | replace "-" "_" | upper | print "SMG_SERVICER_" -}}
{{- range $v.extraEnv -}}
{{- if eq .name $variable -}}
{{- fail (printf "extraEnv has %s: set the value %s instead" $variable $value) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- /* Either way works alone. */ -}}
{{- $given := include "smg.flagValues" (toStrings $v.extraArgs) | fromJson -}}
{{- range $v.extraEnv -}}
{{- $_ := set $given .name "" -}}
{{- end -}}
{{- range list
  (list "--weight-cache-mode" "recovery.weightCache" $v.recovery.weightCache)
  (list "--kv-events-config" "kvEvents.enabled" $v.kvEvents.enabled)
  (list "--revision" "revision" $v.revision)
  (list "--lora-paths" "adapters" $v.adapters)
  (list "--otlp-traces-endpoint" "tracing.enabled" $v.tracing.enabled)
  (list "SGLANG_TRACE_LEVEL" "tracing.enabled" $v.tracing.enabled)
  (list "HF_ENDPOINT" "hub.endpoint" $v.hub.endpoint)
  (list "SSL_CERT_FILE" "hub.caCert" $v.hub.caCert.name) -}}
{{- if and (last .) (hasKey $given (first .)) -}}
{{- fail (printf "%s has %s, and %s sets it too: keep one" (ternary "extraArgs" "extraEnv" (hasPrefix "--" (first .))) (first .) (index . 1)) -}}
{{- end -}}
{{- end -}}
