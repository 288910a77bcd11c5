{{- $claim := .Values.cache.claim }}
{{- if $claim.size }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "smg.metadata" (dict "root" . "suffix" "-cache") | nindent 2 }}
spec:
  accessModes: [{{ $claim.accessMode }}]
  {{- with $claim.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $claim.size }}}
{{- end }}
