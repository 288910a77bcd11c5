{{- if .Values.monitoring.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "smg.metadata" (dict "root" . "labels" .Values.monitoring.labels) | nindent 2 }}
spec:
  {{- /* Pods, not the Service, which leaves followers out. */}}
  selector:
    matchLabels:
      {{- include "smg.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      path: /metrics
      interval: {{ .Values.monitoring.intervalSeconds }}s
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "smg.job" . | quote }}}
{{- end }}
