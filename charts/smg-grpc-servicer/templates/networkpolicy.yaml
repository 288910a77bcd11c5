{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- /* No rule for the health port: a pod's own node, and so its kubelet, is always admitted. */}}
{{- /* A rule with an empty `from` would admit everyone, so it is left out. */}}
{{- $rules := list }}
{{- with $policy.clients }}
{{- $rules = append $rules (dict "from" . "ports" (list (dict "port" $.Values.ports.grpc))) }}
{{- end }}
{{- with $policy.scrapers }}
{{- $rules = append $rules (dict "from" . "ports" (list (dict "port" $.Values.ports.metrics))) }}
{{- end }}
{{- /* Ranks and KV transfers pick their ports at random. */}}
{{- $peers := $policy.peers }}
{{- if gt (int .Values.nodes) 1 }}
{{- $peers = append $peers (dict "podSelector" (dict "matchLabels" (include "smg.selector" . | fromYaml))) }}
{{- end }}
{{- with $peers }}
{{- $rules = append $rules (dict "from" .) }}
{{- end }}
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
    {{- toYaml $rules | nindent 4 }}
{{- end }}
