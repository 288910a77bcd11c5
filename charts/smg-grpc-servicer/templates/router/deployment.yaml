{{- $router := .Values.router }}
{{- if $router.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "smg.routerMetadata" (dict "root" .) | nindent 2 }}
spec:
  replicas: {{ $router.replicas }}
  {{- /* It is not ready before a server is. */}}
  progressDeadlineSeconds: {{ include "smg.progressSeconds" . }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "smg.routerSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{ include "smg.modelLabel" . }}: {{ include "smg.modelId" . | quote }}
        {{- merge (include "smg.routerSelector" . | fromYaml) $router.podLabels .Values.commonLabels | toYaml | nindent 8 }}
      {{- with $router.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "smg.name" . }}-router
      {{- /* No preStop hook: after SIGTERM it is unready, and goes on accepting for 5 s. */}}
      terminationGracePeriodSeconds: {{ add (include "smg.routerDrainSeconds" .) 10 }}
      enableServiceLinks: false
      securityContext:
        {{- toYaml $router.podSecurityContext | nindent 8 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $field := list "nodeSelector" "affinity" "tolerations" "topologySpreadConstraints" "priorityClassName" }}
      {{- with get $router $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if not $router.topologySpreadConstraints }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "smg.routerSelector" . | nindent 14 }}
      {{- end }}
      {{- if $router.relay.enabled }}
      automountServiceAccountToken: false
      initContainers:
        - {{ include "smg.relayContainer" . | indent 10 | trim }}
      {{- end }}
      containers:
        - {{ include "smg.routerContainer" . | indent 10 | trim }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: cache, emptyDir: {}}
        {{- if $router.relay.enabled }}
        - {name: relay, emptyDir: {}}
        {{- end }}
        {{- with $router.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
