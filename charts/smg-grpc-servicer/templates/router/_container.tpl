{{- define "smg.routerContainer" -}}
{{- $router := .Values.router -}}
name: router
image: {{ printf "%s:%s" $router.image.repository $router.image.tag | quote }}
imagePullPolicy: {{ $router.image.pullPolicy }}
{{- /*
Without a key for them, any caller could add a worker. One that the chart drew would change at each
rendering, and be there for all who can read the release.
*/}}
command:
  - python3
  - -c
  - |
    import os, secrets, sys
    from smg.launch_router import main
    key = os.environ.get("ROUTER_ADMIN_API_KEY", "").strip() or secrets.token_hex(32)
    sys.argv.append("--control-plane-api-keys=chart:chart:admin:" + key)
    main()
args:
  {{- include "smg.routerArgs" . | nindent 2 }}
env:
  - {name: HOME, value: /cache}
  {{- $secrets := dict "ROUTER_API_KEY" $router.apiKey "ROUTER_ADMIN_API_KEY" $router.adminApiKey }}
  {{- range $router.extraEnv }}
  {{- if eq .name "HF_ENDPOINT" }}
  {{- $_ := set $secrets "HF_TOKEN" $.Values.secrets.hubToken }}
  {{- end }}
  {{- end }}
  {{- /*
  The chart cannot tell how the servers reach their hub: the address, a proxy and a CA may come from
  extraEnvFrom, a volume or the image. So the router asks no hub, and takes the tokenizer from a
  server. It has no switch for that, but gives up at once on an address that is no URL.
  */}}
  {{- if not (hasKey $secrets "HF_TOKEN") }}
  - {name: HF_ENDPOINT, value: none}
  {{- end }}
  {{- range $variable, $reference := $secrets }}
  {{- if $reference.name }}
  - name: {{ $variable }}
    valueFrom:
      secretKeyRef: {{ toJson $reference }}
  {{- end }}
  {{- end }}
  {{- with $router.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
ports:
  {{- range $name, $port := $router.ports }}
  - {name: {{ $name }}, containerPort: {{ $port }}}
  {{- end }}
startupProbe:
  httpGet: {port: health, path: /liveness}
  periodSeconds: 2
  failureThreshold: 60
{{- /* It passes while the router has a healthy server and its tokenizer, and is not draining. */}}
readinessProbe:
  httpGet: {port: health, path: /readiness}
  periodSeconds: 2
  failureThreshold: 2
livenessProbe:
  httpGet: {port: health, path: /liveness}
  periodSeconds: 10
  failureThreshold: 3
resources:
  {{- toYaml $router.resources | nindent 2 }}
securityContext:
  {{- toYaml $router.securityContext | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: cache, mountPath: /cache}
  {{- if $router.relay.enabled }}
  - {name: relay, mountPath: {{ include "smg.discoveryFile" . | dir }}, readOnly: true}
  {{- end }}
  {{- with $router.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{- define "smg.routerArgs" -}}
{{- $v := .Values -}}
{{- $readiness := $v.probes.readiness -}}
- {{ print "--host=" $v.host | quote }}
- {{ print "--prometheus-host=" $v.host | quote }}
- --port={{ $v.router.ports.http }}
- --prometheus-port={{ $v.router.ports.metrics }}
- --health-check-port={{ $v.router.ports.health }}
- --policy={{ $v.router.policy }}
{{- if $v.router.apiKey.name }}
- --api-key=$(ROUTER_API_KEY)
{{- end }}
{{- if $v.router.relay.enabled }}
- --discovery-provider=file
- --discovery-file={{ include "smg.discoveryFile" . }}
{{- /* It drops a server that has long been unready, and takes it back only when it reads the file. */}}
- --discovery-check-interval-secs={{ int $readiness.periodSeconds }}
{{- else }}
{{- range include "smg.discoveryFlags" . | splitList " " }}
- {{ quote . }}
{{- end }}
{{- end }}
{{- /* It asks what the kubelet asks, as often. Its own default notices a stall after 3 minutes. */}}
- --health-check-interval-secs={{ int $readiness.periodSeconds }}
- --health-failure-threshold={{ int $readiness.failureThreshold }}
- --health-success-threshold=1
- --worker-startup-check-interval={{ int $readiness.periodSeconds }}
{{- /* A normal step may take half the stall timeout. */}}
- --worker-wedge-secs={{ divf $v.health.stallTimeoutSeconds 2 | ceil | int | max 3 }}
{{- /* A replica refuses requests while it recovers, and would then be shunned for a minute. */}}
- --cb-timeout-duration-secs={{ min $v.health.stallTimeoutSeconds 60 }}
- --shutdown-grace-period-secs={{ include "smg.routerDrainSeconds" . }}
{{- if eq $v.logFormat "json" }}
- --log-json
{{- end }}
{{- if $v.tracing.enabled }}
- --enable-trace
- {{ print "--otlp-traces-endpoint=" $v.tracing.endpoint | quote }}
{{- end }}
{{- include "smg.extraArgs" $v.router.extraArgs }}
{{- end -}}

{{/* On one line. Without pairedWith, a pair's flags lack the other side's selector. */}}
{{- define "smg.discoveryFlags" -}}
{{- $v := .Values -}}
--service-discovery --service-discovery-namespace {{ .Release.Namespace }} --service-discovery-port {{ $v.ports.grpc }}
{{- with $v.disaggregationMode }} --pd-disaggregation --{{ . }}-selector{{ else }} --selector{{ end }} {{ include "smg.discoverySelector" (dict "root" . "instance" (include "smg.instance" .)) }}
{{- with $v.pairedWith }} --{{ ternary "decode" "prefill" (eq $v.disaggregationMode "prefill") }}-selector {{ include "smg.discoverySelector" (dict "root" $ "instance" .) }}{{ end }}
{{- end -}}

{{/*
As long as a server gives its requests. With a relay that may be short, since a server's streams
move. A router's own do not.
*/}}
{{- define "smg.routerDrainSeconds" -}}
{{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds | max (ternary 610 10 .Values.router.relay.enabled) }}
{{- end -}}
