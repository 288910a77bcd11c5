{{- $scaling := .Values.autoscaling }}
{{- if and $scaling.enabled (eq $scaling.kind "keda") }}
{{- /* Sums over the replicas: KEDA divides each by its threshold to get their number. */}}
{{- $job := printf "job=%q" (include "smg.job" .) }}
{{- $signals := list
  (dict "name" "queued-requests" "threshold" $scaling.queuedRequests
    "query" (printf "sum(smg_servicer_scheduler_queued_requests{%s})" $job))
  (dict "name" "kv-usage" "threshold" $scaling.kvUsageRatio
    "query" (printf "sum(avg without (dp_rank) (smg_servicer_scheduler_kv_usage_ratio{%s}))" $job)) }}
{{- $hpa := pick $scaling "behavior" }}
{{- /* Chart 1's autoscaler lacks the annotation that lets KEDA overlook it, so KEDA takes it over. */}}
{{- $earlier := lookup "autoscaling/v2" "HorizontalPodAutoscaler" .Release.Namespace (include "smg.name" .) }}
{{- $takesOver := and $earlier (not (dig "metadata" "annotations" "validations.keda.sh/hpa-ownership" "" $earlier)) }}
{{- if $takesOver }}
{{- $_ := set $hpa "name" (include "smg.name" .) }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "smg.metadata" (dict "root" .) | nindent 2 }}
  {{- if $takesOver }}
  annotations:
    scaledobject.keda.sh/transfer-hpa-ownership: "true"
  {{- end }}
spec:
  scaleTargetRef: {{ include "smg.workload" . }}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  {{- with $hpa }}
  advanced:
    horizontalPodAutoscalerConfig:
      {{- toYaml . | nindent 6 }}
  {{- end }}
  triggers:
    {{- range $signals }}
    {{- if .threshold }}
    - type: prometheus
      name: {{ .name }}
      metricType: AverageValue
      metadata:
        {{- $own := dict "serverAddress" $scaling.keda.serverAddress "query" .query "threshold" (toJson .threshold) }}
        {{- /* By default, KEDA would take a lost scrape for no load, and scale down. */}}
        {{- merge $own $scaling.keda.metadata (dict "ignoreNullValues" "false") | toYaml | nindent 8 }}
      {{- with $scaling.keda.authenticationRef }}
      authenticationRef: {{ toJson . }}
      {{- end }}
    {{- end }}
    {{- end }}
{{- end }}
