{{- $policy := .Values.networkPolicy }}
{{- /* Between nodes, SGLang unpickles whatever reaches its sockets on the pod's address. */}}
{{- if or $policy.enabled (and $policy.protectGroup (gt (int .Values.nodes) 1)) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "smg.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "smg.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- include "smg.ingress" . | trim | default "[]" | nindent 4 }}
{{- end }}
