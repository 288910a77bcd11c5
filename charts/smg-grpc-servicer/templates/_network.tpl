{{/* A list of one ingress rule, or of none: an empty `from` would admit everyone. Takes `from`, and optionally `port`. */}}
{{- define "smg.rule" -}}
{{- if .from }}
- from: {{ toJson .from }}
  {{- with .port }}
  ports: [{port: {{ . }}}]
  {{- end }}
{{- end }}
{{- end -}}

{{/* A NetworkPolicy peer. Takes the label `name`, and optionally `instance`. */}}
{{- define "smg.peer" -}}
podSelector:
  matchLabels:
    app.kubernetes.io/name: {{ .name }}
    {{- with .instance }}
    app.kubernetes.io/instance: {{ quote . }}
    {{- end }}
{{- end -}}

{{- define "smg.ingress" -}}
{{- $v := .Values -}}
{{- $policy := $v.networkPolicy -}}
{{- $instance := include "smg.instance" . -}}
{{- /* Ranks and KV transfers pick their ports at random, so peers get every port. */ -}}
{{- $peers := $policy.peers -}}
{{- if gt (int $v.nodes) 1 -}}
{{- $peers = append $peers (include "smg.peer" (dict "name" "smg-grpc-servicer" "instance" $instance) | fromYaml) -}}
{{- end -}}
{{- /* A side that names no other admits every server in the namespace. */ -}}
{{- if or $v.pairedWith (and $v.disaggregationMode (not $policy.peers)) -}}
{{- $peers = append $peers (include "smg.peer" (dict "name" "smg-grpc-servicer" "instance" $v.pairedWith) | fromYaml) -}}
{{- end -}}

{{- $callers := $policy.directClients -}}
{{- if $v.router.enabled -}}
{{- $callers = append $callers (include "smg.peer" (dict "name" "smg-router" "instance" $instance) | fromYaml) -}}
{{- else if $policy.enabled -}}
{{- $callers = concat $callers $policy.clients -}}
{{- end -}}
{{- with $v.pairedWith -}}
{{- $callers = append $callers (include "smg.peer" (dict "name" "smg-router" "instance" .) | fromYaml) -}}
{{- end -}}
{{- /* A side of a pair cannot see whether the other has the router, and so takes it that it has. */ -}}
{{- if or $policy.enabled $v.router.enabled $v.pairedWith -}}
{{- include "smg.rule" (dict "from" $callers "port" $v.ports.grpc) -}}
{{- else }}
- ports: [{port: {{ $v.ports.grpc }}}]
{{- end -}}

{{- if $policy.enabled -}}
{{- /* No rule for the health port: a pod's own node, and so its kubelet, is always admitted. */ -}}
{{- include "smg.rule" (dict "from" $policy.scrapers "port" $v.ports.metrics) -}}
{{- else }}
- ports:
    - {port: {{ $v.ports.metrics }}}
    - {port: {{ $v.ports.health }}}
    {{- /* An init container with a restartPolicy is a sidecar too. */}}
    {{- range concat $v.sidecars $v.initContainers }}
    {{- range .ports }}
    - {port: {{ int .containerPort }}, protocol: {{ .protocol | default "TCP" }}}
    {{- end }}
    {{- end }}
{{- end -}}
{{- include "smg.rule" (dict "from" $peers) -}}
{{- with $policy.extraRules }}
{{ toYaml . }}
{{- end -}}
{{- end -}}
