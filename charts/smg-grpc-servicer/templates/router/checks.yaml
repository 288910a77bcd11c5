{{- /* Renders nothing. It refuses a router that could not do its job. */ -}}
{{- $v := .Values -}}
{{- if $v.router.enabled -}}

{{- if or $v.secrets.apiKey.name $v.tls.secretName -}}
{{- fail "router.enabled cannot go with secrets.apiKey or tls.secretName: the router calls the servers in plaintext and without a key. Use router.apiKey: the NetworkPolicy admits only the router to the servers" -}}
{{- end -}}

{{- if and $v.disaggregationMode (not $v.pairedWith) -}}
{{- fail "router.enabled with disaggregationMode needs pairedWith: the router must find both sides" -}}
{{- end -}}

{{- if not $v.router.image.tag -}}
{{- fail "router.image.tag is required" -}}
{{- end -}}

{{- if lt (mul $v.probes.readiness.periodSeconds $v.probes.readiness.successThreshold) 7 -}}
{{- fail "probes.readiness.successThreshold times periodSeconds must be at least 7: the router can take a minute to readmit a pod that was unready for less" -}}
{{- end -}}

{{- include "smg.checkPorts" (dict "value" "router.ports" "ports" $v.router.ports) -}}

{{- $owned := dict
  "--host" "host" "--prometheus-host" "host" "--port" "router.ports.http"
  "--prometheus-port" "router.ports.metrics" "--health-check-port" "router.ports.health"
  "--policy" "router.policy" "--api-key" "router.apiKey" "--service-discovery-port" "ports.grpc"
  "--pd-disaggregation" "disaggregationMode" "--prefill-selector" "pairedWith"
  "--decode-selector" "pairedWith" "--shutdown-grace-period-secs" "drain.timeoutSeconds" -}}
{{- include "smg.checkFlags" (dict "value" "router.extraArgs" "args" $v.router.extraArgs "owned" $owned) -}}

{{- end -}}
