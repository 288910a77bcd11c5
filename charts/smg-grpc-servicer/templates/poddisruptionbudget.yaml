{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "smg.metadata" (dict "root" .) | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  {{- /* A pod that never turns ready must not block the drain of its node. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- /* Followers too: evicting one restarts its whole group. */}}
  selector:
    matchLabels:
      {{- include "smg.selector" . | nindent 6 }}
{{- end }}
