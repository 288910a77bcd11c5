{{/* Each of these takes the root, and `follower`. */}}

{{- define "smg.container" -}}
{{- $v := .root.Values -}}
name: servicer
image: {{ include "smg.image" .root | quote }}
imagePullPolicy: {{ $v.image.pullPolicy }}
command: [smg-servicer, serve]
args:
  {{- include "smg.args" . | nindent 2 }}
env:
  {{- include "smg.env" . | nindent 2 }}
{{- with $v.extraEnvFrom }}
envFrom:
  {{- toYaml . | nindent 2 }}
{{- end }}
ports:
  - {name: metrics, containerPort: {{ $v.ports.metrics }}}
  - {name: health, containerPort: {{ $v.ports.health }}}
  {{- if not .follower }}
  - {name: grpc, containerPort: {{ $v.ports.grpc }}}
  {{- if eq $v.disaggregationMode "prefill" }}
  - {name: bootstrap, containerPort: {{ $v.ports.bootstrap }}}
  {{- end }}
  {{- end }}
{{- range $service, $timing := $v.probes }}
{{ $service }}Probe:
  grpc: {port: {{ $v.ports.health }}, service: {{ $service }}}
  {{- toYaml $timing | nindent 2 }}
  {{- if eq $service "startup" }}
  failureThreshold: {{ divf $v.health.startupTimeoutSeconds $timing.periodSeconds | ceil | int }}
  {{- end }}
{{- end }}
resources:
  {{- include "smg.resources" .root | nindent 2 }}
securityContext:
  {{- toYaml $v.securityContext | nindent 2 }}
{{- /* A server that fails says why in its last lines, which `kubectl describe` then shows. */}}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: shm, mountPath: /dev/shm}
  - {name: tmp, mountPath: /tmp}
  {{- include "smg.downloadMounts" .root | nindent 2 }}
  {{- if $v.tls.secretName }}
  - {name: tls, mountPath: /etc/smg-servicer/tls, readOnly: true}
  {{- end }}
{{- end -}}

{{- define "smg.args" -}}
{{- $v := .root.Values -}}
- {{ print "--model-path=" $v.model | quote }}
{{- with $v.revision }}
- {{ print "--revision=" . | quote }}
{{- end }}
{{- with $v.servedModelName }}
- {{ print "--served-model-name=" . | quote }}
{{- end }}
- {{ print "--host=" $v.host | quote }}
- --port={{ $v.ports.grpc }}
- --metrics-port={{ $v.ports.metrics }}
- --workers={{ $v.workers }}
- --stall-timeout={{ int $v.health.stallTimeoutSeconds }}
- --hang-timeout={{ int $v.health.hangTimeoutSeconds }}
- --drain-delay={{ int $v.drain.delaySeconds }}
- --drain-timeout={{ int $v.drain.timeoutSeconds }}
{{ include "smg.settings" .root }}
- --tp-size={{ $v.tensorParallelSize | default (mul (max 1 $v.gpu.count) $v.nodes) }}
{{- /* Without it, a pod that cannot see its GPU would fall back to the CPU and turn ready. */}}
{{- if and $v.gpu.count (hasPrefix "nvidia.com/" $v.gpu.resource) }}
- --device=cuda
{{- end }}
{{- if gt (int $v.nodes) 1 }}
- --nnodes={{ $v.nodes }}
- --node-rank=$(NODE_RANK)
- --dist-init-addr=$(LWS_LEADER_ADDRESS):{{ $v.ports.rendezvous }}
{{- end }}
{{- with $v.disaggregationMode }}
- --disaggregation-mode={{ . }}
- --disaggregation-bootstrap-port={{ $v.ports.bootstrap }}
{{- end }}
{{- if $v.tls.secretName }}
- --ssl-certfile=/etc/smg-servicer/tls/tls.crt
- --ssl-keyfile=/etc/smg-servicer/tls/tls.key
- --enable-ssl-refresh
{{- end }}
{{- if $v.tls.verifyClients }}
- --ssl-ca-certs=/etc/smg-servicer/tls/ca.crt
{{- end }}
{{- if $v.monitoring.sglangMetrics }}
- --enable-metrics
{{- end }}
{{- with $v.monitoring.latencyBuckets }}
- --latency-buckets={{ toJson . | trimAll "[]" }}
{{- end }}
{{- if eq $v.logFormat "json" }}
- --log-format=json
{{- end }}
{{- if $v.tracing.enabled }}
- --enable-trace
- {{ print "--otlp-traces-endpoint=" $v.tracing.endpoint | quote }}
{{- end }}
{{- if $v.adapters }}
- --lora-paths
{{- range $v.adapters }}
- {{ print .name "=" .path | quote }}
{{- end }}
- --enable-lora
{{- end }}
{{- /* Given an address that is no wildcard, the schedulers connect and the server binds. */}}
{{- if $v.kvEvents.enabled }}
{{- $config := dict "publisher" "zmq" "endpoint" (printf "tcp://127.0.0.1:%d" (int $v.kvEvents.port)) }}
- {{ print "--kv-events-config=" (toJson $config) | quote }}
{{- end }}
{{- include "smg.extraArgs" $v.extraArgs }}
{{- end -}}

{{/* Takes the list. As text, Helm would write the number 1048576 as 1.048576e+06. */}}
{{- define "smg.extraArgs" -}}
{{- range . }}
- {{ ternary . (toJson .) (kindIs "string" .) | quote }}
{{- end }}
{{- end -}}

{{- define "smg.env" -}}
{{- $v := .root.Values -}}
{{- /* Not a flag, so that `smg-servicer status` in the container finds the port too. */ -}}
- {name: SMG_SERVICER_HEALTH_PORT, value: "{{ $v.ports.health }}"}
{{ include "smg.downloadEnv" .root }}
{{- if $v.tracing.enabled }}
- {name: SGLANG_TRACE_LEVEL, value: "{{ int $v.tracing.level }}"}
{{- end }}
{{- /* An NVIDIA image asks for all of a node's GPUs. This would also hide one that was granted. */}}
{{- if not (or $v.gpu.count (contains "nvidia.com/" (toJson $v.resources)) $v.resourceClaims) }}
{{- if not (contains `"NVIDIA_VISIBLE_DEVICES"` (toJson $v.extraEnv)) }}
- {name: NVIDIA_VISIBLE_DEVICES, value: void}
{{- end }}
{{- end }}
- name: SMG_SERVICER_NODE_NAME
  valueFrom:
    fieldRef:
      fieldPath: spec.nodeName
{{- if gt (int $v.nodes) 1 }}
- name: NODE_RANK
  valueFrom:
    fieldRef:
      fieldPath: metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']
{{- end }}
{{- $variables := dict
  "hubToken" "HF_TOKEN" "apiKey" "SMG_SERVICER_API_KEY" "adminApiKey" "SMG_SERVICER_ADMIN_API_KEY"
  "tlsKeyPassword" "SMG_SERVICER_SSL_KEYFILE_PASSWORD" }}
{{- range $secret, $reference := $v.secrets }}
{{- if $reference.name }}
- name: {{ get $variables $secret }}
  valueFrom:
    secretKeyRef: {{ toJson $reference }}
{{- end }}
{{- end }}
{{- with $v.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end -}}
