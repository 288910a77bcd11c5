{{- if eq (int .Values.nodes) 1 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "smg.metadata" (dict "root" .) | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  minReadySeconds: {{ int .Values.minReadySeconds }}
  progressDeadlineSeconds: {{ include "smg.progressSeconds" . }}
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
