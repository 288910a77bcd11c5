{{/* One for each model, so that the routers of the old one never find a new one's pods. */}}
{{- define "smg.replicasService" -}}
{{ include "smg.name" . }}-replicas-{{ include "smg.modelId" . | sha256sum | trunc 8 }}
{{- end -}}

{{- define "smg.discoveryFile" -}}
/relay/workers.json
{{- end -}}

{{/* A native sidecar: the kubelet starts it before the router, and stops it after. */}}
{{- define "smg.relayContainer" -}}
{{- $v := .Values -}}
{{- $relay := $v.router.relay -}}
name: relay
restartPolicy: Always
image: {{ printf "%s:%s" ($relay.image.repository | default (print $v.image.repository "-relay")) ($relay.image.tag | default $v.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ $relay.image.pullPolicy }}
command: [smg-servicer, relay]
args:
  - --replicas={{ include "smg.replicasService" . }}.{{ .Release.Namespace }}.svc:{{ $v.ports.grpc }}
  - --port={{ $relay.ports.first }}
  - --discovery-file={{ include "smg.discoveryFile" . }}
  - {{ print "--metrics-host=" $v.host | quote }}
  - --metrics-port={{ $relay.ports.metrics }}
  - --workers={{ int $relay.workers }}
  - --max-kept-mib={{ int $relay.maxKeptMib }}
  {{- /* As long as a replica may take to come back. */}}
  - --move-timeout={{ int $v.health.startupTimeoutSeconds }}
  - --freeze-timeout={{ int $v.health.stallTimeoutSeconds }}
  {{- /* The router has drained by the time that this gets its signal. */}}
  - --drain-timeout=2
  - --log-format={{ $v.logFormat }}
  {{- include "smg.extraArgs" $relay.extraArgs | nindent 2 }}
env:
  - {name: HOME, value: /relay}
ports:
  - {name: relay-metrics, containerPort: {{ $relay.ports.metrics }}}
startupProbe:
  httpGet: {port: {{ $relay.ports.metrics }}, path: /readiness}
  periodSeconds: 1
  failureThreshold: 120
readinessProbe:
  httpGet: {port: {{ $relay.ports.metrics }}, path: /readiness}
  periodSeconds: 2
  failureThreshold: 3
{{- /* A restart cuts every stream of this router, so it is slow to come. */}}
livenessProbe:
  httpGet: {port: {{ $relay.ports.metrics }}, path: /liveness}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
resources:
  {{- toYaml $relay.resources | nindent 2 }}
securityContext:
  {{- toYaml $v.router.securityContext | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: relay, mountPath: {{ include "smg.discoveryFile" . | dir }}}
{{- end -}}
