{{- $scaling := .Values.autoscaling }}
{{- if and $scaling.enabled (eq $scaling.kind "hpa") }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "smg.metadata" (dict "root" .) | nindent 2 }}
  annotations:
    {{- /* On an upgrade to KEDA, Helm deletes this only after KEDA has judged the ScaledObject. */}}
    validations.keda.sh/hpa-ownership: "false"
spec:
  scaleTargetRef: {{ include "smg.workload" . }}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    {{- with $scaling.queuedRequests }}
    - type: Pods
      pods:
        metric: {name: smg_servicer_scheduler_queued_requests}
        target: {type: AverageValue, averageValue: {{ toJson . | quote }}}
    {{- end }}
    {{- with $scaling.kvUsageRatio }}
    - type: Pods
      pods:
        metric:
          name: smg_servicer_scheduler_kv_usage_ratio
          {{- /* An adapter adds up a pod's series, which is right for queues and wrong for ratios. */}}
          selector:
            matchLabels: {dp_rank: "0"}
        target: {type: AverageValue, averageValue: {{ toJson . | quote }}}
    {{- end }}
  {{- with $scaling.behavior }}
  behavior:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
