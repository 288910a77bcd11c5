{{- if eq (int .Values.nodes) 1 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "smg.metadata" (dict "root" .) | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  {{- /* The old pod drains, then the new one pulls a large image and starts. */}}
  progressDeadlineSeconds: {{ add (include "smg.graceSeconds" .) 600 .Values.health.startupTimeoutSeconds }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml .Values.rollout | nindent 6 }}
  selector:
    matchLabels:
      {{- include "smg.serverSelector" . | nindent 6 }}
  template:
    {{- include "smg.pod" (dict "root" . "follower" false) | nindent 4 }}
{{- end }}
