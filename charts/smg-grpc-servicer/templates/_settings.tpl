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
{{- $queue := $recovery.queueWhileRecovering -}}
{{- if kindIs "string" $queue -}}
{{- $hasOthers := or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) .Values.disaggregationMode -}}
{{- $queue = and (not $hasOthers) (gt (int $restarts) 0) -}}
{{- end -}}
- --engine-restarts={{ int $restarts }}
- --queue-while-recovering={{ ternary "on" "off" $queue }}
{{- if $recovery.weightCache }}
- --weight-cache-mode=daemon
{{- end }}
{{- with $recovery.resumeTimeoutSeconds }}
- --resume-timeout={{ int . }}
{{- end }}
{{- with $recovery.restartTimeoutSeconds }}
- --restart-timeout={{ int . }}
{{- end }}
- --standby={{ ternary "on" "off" $recovery.standby }}
- --release-on-stall={{ ternary "on" "off" $release }}
- --open-admin={{ ternary "on" "off" .Values.openAdmin }}
{{- end -}}
