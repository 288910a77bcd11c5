{{/* Variables and not flags: an image that is older than the chart ignores them, and still starts. */}}
{{- define "smg.settings" -}}
{{- $recovery := .Values.recovery -}}
{{- $restarts := $recovery.engineRestarts -}}
{{- if kindIs "string" $restarts -}}
{{- $restarts = ternary 0 3 (gt (int .Values.nodes) 1) -}}
{{- end -}}
{{- $release := $recovery.releaseOnStall -}}
{{- if kindIs "string" $release -}}
{{- $release = or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) -}}
{{- end -}}
SMG_SERVICER_ENGINE_RESTARTS: "{{ int $restarts }}"
SMG_SERVICER_RESUME_TIMEOUT: "{{ int $recovery.resumeTimeoutSeconds }}"
{{- with $recovery.restartTimeoutSeconds }}
SMG_SERVICER_RESTART_TIMEOUT: "{{ int . }}"
{{- end }}
SMG_SERVICER_STANDBY: "{{ ternary "on" "off" $recovery.standby }}"
SMG_SERVICER_RELEASE_ON_STALL: "{{ ternary "on" "off" $release }}"
SMG_SERVICER_OPEN_ADMIN: "{{ ternary "on" "off" .Values.openAdmin }}"
{{- end -}}
