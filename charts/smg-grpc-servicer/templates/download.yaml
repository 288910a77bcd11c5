{{- $v := .Values }}
{{- $claim := include "smg.cacheClaim" . }}
{{- /* A hook runs before the release's objects are made, so it cannot wait for the chart's claim. */}}
{{- if and $v.download.enabled (or $v.cache.existingClaim (lookup "v1" "PersistentVolumeClaim" .Release.Namespace $claim)) }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "smg.metadata" (dict "root" . "suffix" "-download") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    {{- /* One that has failed stays, with its log. */}}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      {{- /* Another name, so that nothing that is meant for the servers selects it. */}}
      labels:
        {{- merge (dict "app.kubernetes.io/name" "smg-download" "app.kubernetes.io/instance" (include "smg.instance" .)) $v.podLabels $v.commonLabels | toYaml | nindent 8 }}
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        {{- toYaml $v.podSecurityContext | nindent 8 }}
      {{- /* Beside a server: its node has the image, and may be the only one that can mount the claim. */}}
      affinity:
        podAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "smg.selector" . | nindent 20 }}
        {{- with $v.affinity.nodeAffinity }}
        nodeAffinity: {{ toJson . }}
        {{- end }}
      {{- with include "smg.tolerations" . | fromJsonArray }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "serviceAccountName" }}
      {{- with get $v $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: download
          image: {{ include "smg.image" . | quote }}
          imagePullPolicy: {{ $v.image.pullPolicy }}
          command: [smg-servicer, download]
          args: {{ include "smg.downloads" . }}
          env:
            {{- include "smg.downloadEnv" . | nindent 12 }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- if $v.secrets.hubToken.name }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {{ toJson $v.secrets.hubToken }}
            {{- end }}
            {{- range $v.extraEnv }}
            {{- if ne .name "NVIDIA_VISIBLE_DEVICES" }}
            - {{ toJson . }}
            {{- end }}
            {{- end }}
          {{- with $v.extraEnvFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          resources: {{ toJson $v.download.resources }}
          securityContext: {{ toJson $v.securityContext }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- include "smg.downloadMounts" . | nindent 12 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- include "smg.downloadVolumes" . | nindent 8 }}
{{- end }}
