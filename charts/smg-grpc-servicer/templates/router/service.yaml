{{- $service := .Values.router.service }}
{{- if .Values.router.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "smg.routerMetadata" (dict "root" .) | nindent 2 }}
  {{- with $service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $service.type }}
  selector:
    {{- include "smg.routerSelector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ $service.port }}, targetPort: http}
{{- end }}
