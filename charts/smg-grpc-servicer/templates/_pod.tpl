{{/* The supervisor takes up to 15 s to end its processes once the drain is over. */}}
{{- define "smg.graceSeconds" -}}
{{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 20 }}
{{- end -}}

{{/* The old pod drains, then the new one pulls a large image and starts. */}}
{{- define "smg.progressSeconds" -}}
{{ add (include "smg.graceSeconds" .) 600 .Values.health.startupTimeoutSeconds .Values.minReadySeconds }}
{{- end -}}

{{- define "smg.tolerations" -}}
{{- $tolerations := .Values.tolerations -}}
{{- if .Values.gpu.count -}}
{{- $tolerations = append $tolerations (dict "key" .Values.gpu.resource "operator" "Exists" "effect" "NoSchedule") -}}
{{- end -}}
{{ toJson $tolerations }}
{{- end -}}

{{/* A pod template. Takes the root, and `follower`. */}}
{{- define "smg.pod" -}}
{{- $v := .root.Values -}}
{{- $annotations := deepCopy $v.podAnnotations -}}
{{- if and (eq $v.disaggregationMode "prefill") (not .follower) -}}
{{- $_ := set $annotations "sglang.ai/bootstrap-port" (toString $v.ports.bootstrap) -}}
{{- end -}}
metadata:
  {{- /* No version labels: a new chart version alone must not reload every model. */}}
  labels:
    {{- include "smg.selector" .root | nindent 4 }}
    app.kubernetes.io/component: {{ ternary "follower" "server" .follower }}
    {{ include "smg.modelLabel" . }}: {{ include "smg.modelId" .root | quote }}
    {{- with merge (dict) $v.podLabels $v.commonLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with $annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  terminationGracePeriodSeconds: {{ include "smg.graceSeconds" .root }}
  {{- /* A Service's variables, such as SGLANG_PORT, would be read as settings. */}}
  enableServiceLinks: false
  automountServiceAccountToken: false
  securityContext:
    {{- toYaml $v.podSecurityContext | nindent 4 }}
  {{- if $v.hostNetwork }}
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  {{- with include "smg.tolerations" .root | fromJsonArray }}
  tolerations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- range $field := list "imagePullSecrets" "nodeSelector" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "schedulerName" "serviceAccountName" "resourceClaims" "initContainers" }}
  {{- with get $v $field }}
  {{- dict $field . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  containers:
    - {{ include "smg.container" . | indent 6 | trim }}
    {{- with $v.sidecars }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  volumes:
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ include "smg.shmSize" .root }}}
    - name: tmp
      emptyDir: {}
    {{- include "smg.downloadVolumes" .root | nindent 4 }}
    {{- with $v.tls.secretName }}
    - name: tls
      secret: {secretName: {{ quote . }}}
    {{- end }}
{{- end -}}
