{{- if .Values.router.relay.enabled }}
{{- $metadata := include "smg.metadata" (dict "root" .) | fromYaml }}
apiVersion: v1
kind: Service
metadata:
  {{- set $metadata "name" (include "smg.replicasService" .) | toYaml | nindent 2 }}
spec:
  clusterIP: None
  {{- /* A replica that is paused, restarting or draining is unready, and still has streams. */}}
  publishNotReadyAddresses: true
  selector:
    {{- include "smg.serverSelector" . | nindent 4 }}
    {{ include "smg.modelLabel" . }}: {{ include "smg.modelId" . | quote }}
  ports:
    - {name: grpc, port: {{ .Values.ports.grpc }}, targetPort: grpc}
{{- end }}
