{{- /* Renders nothing. It refuses a relay that could not do its job. */ -}}
{{- $v := .Values -}}
{{- $relay := $v.router.relay -}}
{{- if $relay.enabled -}}

{{- if $v.disaggregationMode -}}
{{- fail "router.relay.enabled cannot go with disaggregationMode: half of a pair's request is in the peer, and cannot be moved" -}}
{{- end -}}

{{- if not $v.router.enabled -}}
{{- fail "router.relay.enabled needs router.enabled: the relay runs in the router's pod" -}}
{{- end -}}

{{- if semverCompare "<1.29.0-0" .Capabilities.KubeVersion.Version -}}
{{- fail (printf "router.relay.enabled needs the native sidecars of Kubernetes 1.29, and this is %s" .Capabilities.KubeVersion.Version) -}}
{{- end -}}

{{- $ports := dict "relay.ports.metrics" $relay.ports.metrics -}}
{{- range $name, $port := $v.router.ports -}}
{{- $_ := set $ports (print "ports." $name) $port -}}
{{- end -}}
{{- include "smg.checkPorts" (dict "value" "router" "ports" $ports) -}}
{{- range $name, $port := $ports -}}
{{- if ge (int $port) (int $relay.ports.first) -}}
{{- fail (printf "router.%s must be below router.relay.ports.first, from which the relay counts upwards" $name) -}}
{{- end -}}
{{- end -}}

{{- $owned := dict
  "--port" "router.relay.ports.first" "--metrics-port" "router.relay.ports.metrics"
  "--metrics-host" "host" "--workers" "router.relay.workers" "--max-kept-mib" "router.relay.maxKeptMib" -}}
{{- include "smg.checkFlags" (dict "value" "router.relay.extraArgs" "args" $relay.extraArgs "owned" $owned) -}}

{{- end -}}
