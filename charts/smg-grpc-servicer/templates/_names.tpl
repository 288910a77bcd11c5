{{/* Short enough for the suffixes that a LeaderWorkerSet and its StatefulSets add. */}}
{{- define "smg.name" -}}
{{- $name := printf "smg-%s" .Release.Name | replace "." "-" -}}
{{- if or (gt (len $name) 40) (contains "." .Release.Name) -}}
{{- printf "%s-%s" (trunc 31 $name) (sha256sum .Release.Name | trunc 8) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{- define "smg.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{- define "smg.job" -}}
{{ .Values.monitoring.job | default (printf "%s/%s" .Release.Namespace (include "smg.name" .)) }}
{{- end -}}

{{/* Every pod of the release. */}}
{{- define "smg.selector" -}}
app.kubernetes.io/name: smg-grpc-servicer
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* The pods that have a serving port, which followers lack. */}}
{{- define "smg.serverSelector" -}}
{{ include "smg.selector" . }}
app.kubernetes.io/component: server
{{- end -}}

{{- define "smg.labels" -}}
{{ include "smg.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{/* Takes the root, and optionally further labels and a suffix for the name. */}}
{{- define "smg.metadata" -}}
name: {{ include "smg.name" .root }}{{ .suffix | default "" }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- merge (include "smg.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- end -}}
