{{- if .Values.monitoring.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "smg.metadata" (dict "root" . "suffix" "-dashboard" "labels" .Values.monitoring.dashboard.labels) | nindent 2 }}
data:
  smg-grpc-servicer.json: |
    {{- .Files.Get "dashboards/smg-grpc-servicer.json" | nindent 4 }}
{{- end }}
