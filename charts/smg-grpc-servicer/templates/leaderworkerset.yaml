{{- if gt (int .Values.nodes) 1 }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  {{- /* Its controller makes a Service of the same name, which must not be ours. */}}
  {{- include "smg.metadata" (dict "root" . "suffix" "-group") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- /* A leader cannot turn ready before its followers have joined. */}}
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      {{- toYaml .Values.rollout | nindent 6 }}
  leaderWorkerTemplate:
    size: {{ .Values.nodes }}
    {{- /* A restarted rank cannot rejoin the others. */}}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "smg.pod" (dict "root" . "follower" false) | nindent 6 }}
    workerTemplate:
      {{- include "smg.pod" (dict "root" . "follower" true) | nindent 6 }}
{{- end }}
