{{- if and .Values.router.enabled .Values.monitoring.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "smg.routerMetadata" (dict "root" . "labels" .Values.monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "smg.routerSelector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      path: /metrics
      interval: {{ .Values.monitoring.intervalSeconds }}s
      relabelings:
        {{- /* A job of its own, or a router would pass for a server in the alerts. */}}
        - {action: replace, targetLabel: job, replacement: {{ print (include "smg.job" .) "-router" | quote }}}
    {{- if .Values.router.relay.enabled }}
    - port: relay-metrics
      path: /metrics
      interval: {{ .Values.monitoring.intervalSeconds }}s
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ print (include "smg.job" .) "-relay" | quote }}}
    {{- end }}
{{- end }}
