{{- $policy := .Values.networkPolicy }}
{{- if and .Values.router.enabled $policy.enabled }}
{{- $ports := .Values.router.ports }}
{{- $callers := include "smg.rule" (dict "from" $policy.clients "port" $ports.http) }}
{{- $scrapers := include "smg.rule" (dict "from" $policy.scrapers "port" $ports.metrics) }}
{{- if .Values.router.relay.enabled }}
{{- $scrapers = print $scrapers (include "smg.rule" (dict "from" $policy.scrapers "port" .Values.router.relay.ports.metrics)) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "smg.routerMetadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "smg.routerSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- print $callers $scrapers | trim | default "[]" | nindent 4 }}
{{- end }}
