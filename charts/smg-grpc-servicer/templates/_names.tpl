{{/* Short enough for the suffixes that a LeaderWorkerSet and its StatefulSets add. */}}
{{- define "smg.name" -}}
{{- $name := printf "smg-%s" .Release.Name | replace "." "-" -}}
{{- if .Values.fullnameOverride -}}
{{- .Values.fullnameOverride -}}
{{- else if or (gt (len $name) 40) (contains "." .Release.Name) -}}
{{- printf "%s-%s" (trunc 31 $name) (sha256sum .Release.Name | trunc 8) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{/* Two copies of this chart in one release must not select each other's pods. */}}
{{- define "smg.instance" -}}
{{ .Values.fullnameOverride | default .Release.Name }}
{{- end -}}

{{/* What runs the servers. */}}
{{- define "smg.workload" -}}
{{- if gt (int .Values.nodes) 1 -}}
{apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: {{ include "smg.name" . }}-group}
{{- else -}}
{apiVersion: apps/v1, kind: Deployment, name: {{ include "smg.name" . | quote }}}
{{- end -}}
{{- end -}}

{{- define "smg.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{- define "smg.job" -}}
{{ .Values.monitoring.job | default (printf "%s/%s" .Release.Namespace (include "smg.name" .)) }}
{{- end -}}

{{/* Every pod that runs the model. */}}
{{- define "smg.selector" -}}
app.kubernetes.io/name: smg-grpc-servicer
app.kubernetes.io/instance: {{ include "smg.instance" . | quote }}
{{- end -}}

{{/* The pods that have a serving port, which followers lack. */}}
{{- define "smg.serverSelector" -}}
{{ include "smg.selector" . }}
app.kubernetes.io/component: server
{{- end -}}

{{/* Another name, so that nothing that is meant for the servers selects a router. */}}
{{- define "smg.routerSelector" -}}
app.kubernetes.io/name: smg-router
app.kubernetes.io/instance: {{ include "smg.instance" . | quote }}
{{- end -}}

{{/* The servers of an `instance` that run this model, as the router's flags take them. Takes the root too. */}}
{{- define "smg.discoverySelector" -}}
app.kubernetes.io/name=smg-grpc-servicer app.kubernetes.io/instance={{ .instance }} app.kubernetes.io/component=server {{ include "smg.modelLabel" . }}={{ include "smg.modelId" .root }}
{{- end -}}

{{- define "smg.labels" -}}
{{ include "smg.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{/* Takes the root, and optionally further labels and a suffix for the name. */}}
{{- define "smg.metadata" -}}
name: {{ print (include "smg.name" .root) (.suffix | default "") | quote }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- merge (include "smg.labels" .root | fromYaml) (.labels | default dict) .root.Values.commonLabels | toYaml | nindent 2 }}
{{- end -}}

{{/* Takes the root, and optionally further labels. */}}
{{- define "smg.routerMetadata" -}}
{{- $metadata := include "smg.metadata" (merge (dict "suffix" "-router") .) | fromYaml -}}
{{- $_ := mergeOverwrite $metadata.labels (include "smg.routerSelector" .root | fromYaml) -}}
{{ toYaml $metadata }}
{{- end -}}
