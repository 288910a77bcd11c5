{{- $alerts := .Values.monitoring.alerts }}
{{- if $alerts.enabled }}
{{- $all := merge (include "smg.symptomAlerts" . | fromYaml) (include "smg.alerts" . | fromYaml) }}
{{- range $alerts.disabled }}
{{- if not (hasKey $all .) }}
{{- fail (printf "monitoring.alerts.disabled has %s, which is none of %s" . (keys $all | sortAlpha | join ", ")) }}
{{- end }}
{{- end }}
{{- /* First, since a group's rules are evaluated in order. */}}
{{- $rules := list }}
{{- range $name, $expr := include "smg.recordingRules" . | fromYaml }}
{{- $rules = append $rules (dict "record" $name "expr" $expr "labels" (dict "job" (include "smg.job" $))) }}
{{- end }}
{{- range $name, $alert := $all }}
{{- if not (or $alert.isLeftOut (has $name $alerts.disabled)) }}
{{- $labels := merge (dict "severity" $alert.severity "namespace" $.Release.Namespace) ($alert.labels | default dict) }}
{{- $annotations := dict "summary" $alert.summary "runbook_url" (printf "%s#%s" $alerts.runbookUrl (lower $name)) }}
{{- $rules = append $rules (merge (dict "alert" $name "labels" $labels "annotations" $annotations) (pick $alert "expr" "for")) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "smg.metadata" (dict "root" . "labels" .Values.monitoring.labels) | nindent 2 }}
spec:
  groups:
    - name: smg-grpc-servicer
      interval: {{ .Values.monitoring.intervalSeconds }}s
      rules:
        {{- toYaml $rules | nindent 8 }}
{{- end }}
