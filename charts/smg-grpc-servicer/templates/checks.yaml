{{- /* Renders nothing. It refuses what values.schema.json cannot express, or cannot explain. */ -}}
{{- $v := .Values -}}

{{- if not $v.model -}}
{{- fail "model is required: pass --set model=ORG/NAME, or a folder in one of extraVolumes" -}}
{{- end -}}

{{- if le (int $v.health.hangTimeoutSeconds) (int $v.health.stallTimeoutSeconds) -}}
{{- fail "health.hangTimeoutSeconds must be longer than health.stallTimeoutSeconds" -}}
{{- end -}}

{{- $ports := dict -}}
{{- range $name, $port := $v.ports -}}
{{- with get $ports (toString $port) -}}
{{- fail (printf "ports.%s and ports.%s must differ, but both are %v" . $name $port) -}}
{{- end -}}
{{- $_ := set $ports (toString $port) $name -}}
{{- end -}}

{{- if not (or (trimSuffix "%" (toString $v.rollout.maxSurge) | int) (trimSuffix "%" (toString $v.rollout.maxUnavailable) | int)) -}}
{{- fail "rollout.maxSurge and rollout.maxUnavailable cannot both be 0" -}}
{{- end -}}

{{- if and (not $v.tls.secretName) (or $v.tls.verifyClients $v.secrets.tlsKeyPassword.name) -}}
{{- fail "tls.verifyClients and secrets.tlsKeyPassword need tls.secretName" -}}
{{- end -}}

{{- if and $v.networkPolicy.enabled $v.disaggregationMode (not $v.networkPolicy.peers) -}}
{{- fail "networkPolicy.peers must select the other side of the prefill/decode pair, or no KV cache can be transferred" -}}
{{- end -}}

{{- range $kind := list "limits" "requests" -}}
{{- if hasKey (get $v.resources $kind | default dict) $v.gpu.resource -}}
{{- fail (printf "resources.%s has %s: set gpu.count instead" $kind $v.gpu.resource) -}}
{{- end -}}
{{- end -}}

{{- range $label := list "name" "instance" "component" -}}
{{- if hasKey $v.podLabels (print "app.kubernetes.io/" $label) -}}
{{- fail (printf "podLabels cannot set app.kubernetes.io/%s: the chart's selectors use it" $label) -}}
{{- end -}}
{{- end -}}

{{- /* The probes, ports, grace and secrets would no longer match what the server does. */ -}}
{{- $owned := dict
  "--model" "model" "--model-path" "model" "--host" "host" "--port" "ports.grpc"
  "--metrics-port" "ports.metrics" "--smg-http-sidecar-port" "ports.metrics"
  "--health-port" "ports.health" "--workers" "workers" "--tokenizer-worker-num" "workers"
  "--stall-timeout" "health.stallTimeoutSeconds" "--hang-timeout" "health.hangTimeoutSeconds"
  "--drain-delay" "drain.delaySeconds" "--drain-timeout" "drain.timeoutSeconds"
  "--tp" "tensorParallelSize" "--tp-size" "tensorParallelSize"
  "--tensor-parallel-size" "tensorParallelSize"
  "--nnodes" "nodes" "--node-rank" "nodes" "--dist-init-addr" "ports.rendezvous"
  "--disaggregation-mode" "disaggregationMode" "--disaggregation-bootstrap-port" "ports.bootstrap"
  "--api-key" "secrets.apiKey" "--admin-api-key" "secrets.adminApiKey"
  "--ssl-keyfile-password" "secrets.tlsKeyPassword" -}}
{{- range $v.extraArgs -}}
{{- $flag := regexFind "^[^= ]*" (toString .) -}}
{{- with get $owned $flag -}}
{{- fail (printf "extraArgs has %s: set the value %s instead" $flag .) -}}
{{- end -}}
{{- end -}}
