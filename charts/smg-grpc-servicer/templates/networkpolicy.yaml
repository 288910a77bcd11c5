{{- $policy := .Values.networkPolicy }}
{{- /* SGLang's own sockets have no authentication, and some unpickle whatever reaches them. */}}
{{- if or $policy.enabled (and $policy.baseline $policy.protectGroup) }}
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
