{{/* A Kubernetes quantity as a plain number. */}}
{{- define "smg.quantity" -}}
{{- $units := dict "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $unit := regexFind "[a-zA-Z]*$" (toString .) -}}
{{ mulf (trimSuffix $unit (toString .)) (get $units $unit | default 1) }}
{{- end -}}

{{- define "smg.shmSize" -}}
{{ .Values.shm.size | default (printf "%dGi" (mul 4 (max 1 .Values.gpu.count))) }}
{{- end -}}

{{/* The server's. values.yaml gives the reasons for its default requests. */}}
{{- define "smg.resources" -}}
{{- $v := .Values -}}
{{- $schedulers := max 1 $v.gpu.count -}}
{{- $shm := divf (include "smg.quantity" (include "smg.shmSize" .)) 1073741824 | ceil | int -}}
{{- $usual := dict "cpu" (add 1 (mul 2 $schedulers)) "memory" (printf "%dGi" (add 2 (mul 4 $schedulers) $shm)) -}}
{{- $resources := merge (deepCopy $v.resources) (dict "requests" dict) -}}
{{- range $name, $request := $usual -}}
{{- /* No pod may request more than its limit. */ -}}
{{- with get ($resources.limits | default dict) $name -}}
{{- if lt (include "smg.quantity" . | float64) (include "smg.quantity" $request | float64) -}}
{{- $request = . -}}
{{- end -}}
{{- end -}}
{{- if not (hasKey $resources.requests $name) -}}
{{- $_ := set $resources.requests $name $request -}}
{{- end -}}
{{- end -}}
{{- if and $v.gpu.count (not $v.gpu.claim) -}}
{{- $resources = merge $resources (dict "limits" (dict $v.gpu.resource $v.gpu.count)) -}}
{{- end -}}
{{- if not (hasKey $resources "claims") -}}
{{- range $v.resourceClaims -}}
{{- $_ := set $resources "claims" (append ($resources.claims | default list) (pick . "name")) -}}
{{- end -}}
{{- end -}}
{{ toYaml $resources }}
{{- end -}}
